"""Small chat templates, put together from the part that writes an assistant's turn."""

from tests.support.vocabularies import tokenizer_json, write_json

_FRAME = """
{%- if tools %}<|start|>system\nTools: {{ tools | tojson }}<|stop|>{{ '\\n' }}{% endif %}
{%- for m in messages %}
{{- '<|start|>' + m.role + '\\n' }}
{%- if m.role == 'assistant' %}TURN{% else %}{{ m.content }}{% endif %}
{{- '<|stop|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|start|>assistant\\n' }}PREFILL{% endif %}"""

EOS = "<|stop|>"
CONTENT = "{{ m.content or '' }}"
JSON = "{{ c.arguments | tojson }}"
OBJECT = "{{ {'name': c.name, 'arguments': c.arguments} | tojson }}"
VALUE = "{{ v if v is string else v | tojson }}"


def chat(turn: str = CONTENT, prefill: str = "") -> str:
    return _FRAME.replace("TURN", turn).replace("PREFILL", prefill)


def calls(call: str, open: str = "", separator: str = "", close: str = "") -> str:
    """Writes each call, as `c`, with `call`; `t` is the whole tool call, which has the id."""
    return (
        f"{{% if m.tool_calls %}}{_text(open)}{{% for t in m.tool_calls %}}{{% set c = t.function %}}{call}"
        f"{{% if not loop.last %}}{_text(separator)}{{% endif %}}{{% endfor %}}{_text(close)}{{% endif %}}"
    )


def arguments(argument: str, separator: str = "") -> str:
    """Writes each argument, as `k` and `v`, with `argument`."""
    return (
        f"{{% for k, v in c.arguments.items() %}}{{{{ '' }}}}{argument}"
        f"{{% if not loop.last %}}{_text(separator)}{{% endif %}}{{% endfor %}}{{{{ '' }}}}"
    )


def reasoning(open: str, close: str, field: str = "reasoning_content") -> str:
    return f"{{% if m.{field} %}}{_text(open)}{{{{ m.{field} }}}}{_text(close)}{{% endif %}}"


def _text(text: str) -> str:
    """As an expression, so that Jinja trims none of its whitespace."""
    return f"{{{{ {text!r} }}}}"


HERMES = chat(reasoning("<think>\n", "\n</think>\n") + CONTENT + calls(f"<tool_call>\n{OBJECT}\n</tool_call>"))
# Values without their keys, which nothing could read back.
POSITIONAL = chat(CONTENT + calls("<run>{{ c.name }} " + arguments("{{ v }}", " | ") + "</run>"))


def model_folder(folder, template=None, tokens=(), model_type="", **settings):
    """A model's folder with a tiny vocabulary, in which `tokens` are added tokens."""
    write_json(folder / "tokenizer.json", tokenizer_json(["a", "b"], {"type": "Fuse"}, [EOS], tokens))
    write_json(folder / "tokenizer_config.json", {"eos_token": EOS, "chat_template": template, **settings})
    write_json(folder / "config.json", {"model_type": model_type})
    return folder
