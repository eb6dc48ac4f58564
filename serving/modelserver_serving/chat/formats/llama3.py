"""The format of Llama 3: the whole reply is `{"name": …, "parameters": {…}}`, sometimes after `<|python_tag|>`."""

from modelserver_serving.chat.formats.format import Format
from modelserver_serving.chat.formats.syntax import SPACE, json_objects, pattern

_BEFORE_NAME = pattern("{\n") + f'(?:"type": ?"function",{SPACE})?"name": ?"'

FORMAT = Format(
    name="llama3",
    template_hint="ipython",
    opener="<|python_tag|>",
    calls=json_objects(before_name=_BEFORE_NAME, before_arguments=', "parameters": '),
    # A semicolon may separate calls.
    bare_opener=f"(?:;{SPACE})?{_BEFORE_NAME}",
    bare_json=True,
)
