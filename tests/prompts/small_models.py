"""Models of bytes and a few markers, with the tests' own template changed to have one of the real ones' faults."""

import json
from functools import cache

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import unspool
from tests.support.chat_model import TEMPLATE

LOOP = "{%- for message in messages %}"
# As Qwen's templates do, it keeps only the reasoning that follows the user's last message.
FORGETFUL = TEMPLATE.replace(
    "{%- if message.reasoning_content %}",
    "{%- set asked = messages[loop.index :] | selectattr('role', 'eq', 'user') | list %}"
    "{%- if message.reasoning_content and (keep_thoughts or not asked) %}",
)


@cache
def _vocabulary():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: id for id, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    return unspool.load_vocabulary(tokenizer)


@cache
def small_model(template=TEMPLATE):
    return unspool.load(_vocabulary(), unspool.get_format("hermes", "think"), chat_template=template)


def shown(model, ids):
    """The ids as text, with each message in brackets."""
    return model.vocabulary.decode(ids, False).replace("<|im_start|>", "[").replace("<|im_end|>\n", "]")


def text(messages, tools=None, before="", only="true", template=TEMPLATE, **variables):
    """The prompt, by a template that runs `before` at the start of each message, and shows `only` some."""
    model = small_model(template.replace(LOOP, f"{{%- for message in messages if {only} %}}{before}"))
    return shown(model, model.render(messages, tools, **variables))


def refusing(condition):
    return f"{{%- if {condition} %}}{{{{ raise_exception('no') }}}}{{% endif %}}"


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def calling(*arguments, content=None, first=0, **fields):
    functions = [{"name": "weather", "arguments": text} for text in arguments]
    calls = [{"id": f"call{i}", "type": "function", "function": each} for i, each in enumerate(functions, first)]
    return said("assistant", content, tool_calls=calls, **fields)


def result(content, index=0):
    return said("tool", content, tool_call_id=f"call{index}")


def in_order(prompt, *words):
    return all(word in prompt for word in words) and sorted(words, key=prompt.index) == list(words)


OSLO, ROME = (json.dumps({"city": city}) for city in ("Oslo", "Rome"))
ASK, CALL = said("user", "Weather?"), calling(OSLO)
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
