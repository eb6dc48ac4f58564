"""How model families write tool calls and reasoning. A new one is a new file and a line in `FORMATS`."""

from modelserver_serving.chat.formats import gemma, gpt_oss, hermes, llama3, mistral, qwen_xml

# In the order in which they are tried against a template.
FORMATS = (gpt_oss.FORMAT, gemma.FORMAT, mistral.FORMAT, qwen_xml.FORMAT, hermes.FORMAT, llama3.FORMAT)
GENERIC = hermes.FORMAT
