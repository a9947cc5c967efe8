"""Ollama's Modelfile for a GGUF file.

Ollama's templates are Go's, and the model's is Jinja. So the model's template is run on a short conversation, and the
text that it puts around and between the messages becomes the constants of a Go template.
"""

import json
import re
from collections.abc import Sequence
from typing import Any

from outgrow.llm.data.tokenising import leading_ids

_MARK = "outgrowmessage"
# The fields between < and > are the constants.
_TEMPLATE = """{{- if .System }}<before_system>{{ .System }}<after_system>{{ else }}<start>{{ end }}
{{- $role := "" }}
{{- range .Messages }}
{{- if eq .Role "user" }}{{ if $role }}<before_user>{{ end }}{{ .Content }}{{ $role = .Role }}
{{- else if eq .Role "assistant" }}<before_reply>{{ .Content }}{{ $role = .Role }}
{{- end }}
{{- end }}
{{- if ne $role "assistant" }}<prompt>{{ end }}"""


def modelfile(file_name: str, tokenizer: Any, stops: Sequence[int]) -> str:
    lines = [f'FROM "./{file_name}"']
    if template := _go_template(tokenizer):
        lines.append(f'TEMPLATE """{template}"""')
    # A Modelfile has no escapes.
    texts = (tokenizer.decode([index]) for index in stops)
    lines += [f'PARAMETER stop "{text}"' for text in texts if text.isprintable() and text.strip() and '"' not in text]
    return "\n".join(lines) + "\n"


def _go_template(tokenizer: Any) -> str | None:
    turns = _text_around(tokenizer, ["user", "assistant", "user"])
    if turns is None:
        return None
    start, before_reply, before_user, prompt = turns
    before_system, after_system, _ = _text_around(tokenizer, ["system", "user"]) or (start, "\n\n", "")
    constants = {
        "start": start,
        "before_system": before_system,
        "after_system": after_system,
        "before_reply": before_reply,
        "before_user": before_user,
        "prompt": prompt,
    }
    # As quoted strings they stay text, whatever braces and quotes they hold.
    return re.sub(
        r"<(\w+)>", lambda field: f"{{{{ {json.dumps(constants[field[1]], ensure_ascii=False)} }}}}", _TEMPLATE
    )


def _text_around(tokenizer: Any, roles: list[str]) -> list[str] | None:
    """What the chat template puts before each message, and after the last. None if it refuses or drops one."""
    for content in (_MARK, [{"type": "text", "text": _MARK}]):
        messages = [{"role": role, "content": content} for role in roles]
        try:
            text: str = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        except Exception:  # A template is a program, and can raise anything.
            continue
        # The server adds the token that begins text.
        parts = text.removeprefix(tokenizer.decode(leading_ids(tokenizer))).split(_MARK)
        if len(parts) == len(roles) + 1:
            return parts
    return None
