"""SmolLM2 with a chat template, written for these tests, that has reasoning and tools."""

import json
import shutil
from functools import cache

from tests.support.gguf_models import SMOLLM
from tests.support.hub import hub_folder

TEMPLATE = """\
{%- if tools %}
{{- '<|im_start|>system\\nTools:' }}
{%- for tool in tools %}{{ '\\n' + tool.function | tojson }}{% endfor %}
{{- '<|im_end|>\\n' }}
{%- endif %}
{%- for message in messages %}
{{- '<|im_start|>' + message.role + '\\n' }}
{%- if message.reasoning_content %}{{ '<think>\\n' + message.reasoning_content + '\\n</think>\\n\\n' }}{% endif %}
{{- message.content or '' }}
{%- for call in message.tool_calls or [] %}
{{- '<tool_call>\\n{"name": "' + call.function.name + '", "arguments": ' + call.function.arguments | tojson }}
{{- '}\\n</tool_call>' }}
{%- endfor %}
{{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
{{- '<|im_start|>assistant\\n' }}
{%- if always_think is defined and always_think %}{{ '<think>\\n' }}{% endif %}
{%- endif %}"""

WEATHER = {
    "type": "function",
    "function": {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}},
}
WEATHER_CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
END_ID = 2


@cache
def tokenizer_folder(name=SMOLLM):
    return hub_folder(name, "tokenizer.json", "*config.json", "special_tokens_map.json")


@cache
def tokenizer():
    from tokenizers import Tokenizer

    return Tokenizer.from_file(str(tokenizer_folder() / "tokenizer.json"))


def encode(text):
    return tokenizer().encode(text).ids


def decode(ids):
    return tokenizer().decode(ids, skip_special_tokens=False)


def write_chat_model(folder, weights=None, template=TEMPLATE):
    """Fills `folder`, with a link to the file `weights` if there is one."""
    for name in ("tokenizer.json", "config.json", "generation_config.json"):
        shutil.copyfile(tokenizer_folder() / name, folder / name)
    config = json.loads((tokenizer_folder() / "tokenizer_config.json").read_text("utf-8"))
    (folder / "tokenizer_config.json").write_text(json.dumps({**config, "chat_template": template}))
    if weights:
        (folder / weights.name).symlink_to(weights)
    return folder
