"""Llama 3: the whole reply is `{"name": …, "parameters": {…}}`, sometimes after `<|python_tag|>`."""

from modelserver_serving.chat.formats.format import Format, json_calls

FORMAT = Format("llama3", "ipython", "<|python_tag|>", None, json_calls, bare_opener="{")
