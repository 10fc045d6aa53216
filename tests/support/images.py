"""Images for tests, the parts that carry them in each protocol, and a chat template that writes them."""

import base64
import random
import struct
import zlib

RED, BLUE = (255, 0, 0), (0, 0, 255)

TEMPLATE = (
    "{%- for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text | trim }}"
    "{% elif message.role == 'user' %}<|vision_start|><|image_pad|><|vision_end|>{% endif %}"
    "{% endfor %}{% endif %}"
    "{% for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
PLACEHOLDER = "<|vision_start|><|image_pad|><|vision_end|>"


def png(colour=RED, side=64, *, claims=None, bits=8):
    """A square of one colour or, for a number, of the noise with that seed. It `claims` another side in its header."""
    if isinstance(colour, int):
        rows = [b"\0" + random.Random(colour * side + row).randbytes(3 * side) for row in range(side)]
    else:
        rows = [b"\0" + bytes(colour) * side] * side
    header = struct.pack(">IIBBBBB", claims or side, claims or side, bits, 2, 0, 0, 0)
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(b"".join(rows), 1), b"IEND"]
    framed = [struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in chunks]
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def chat_image(data):
    """A string is the URL as it is."""
    return {"type": "image_url", "image_url": {"url": data if isinstance(data, str) else data_url(data)}}


def responses_image(data):
    return {"type": "input_image", "image_url": data_url(data)}


def messages_image(data):
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(data).decode()}
    return {"type": "image", "source": source}


def text(words):
    return {"type": "text", "text": words}


def asking(*parts):
    return [{"role": "user", "content": [text(part) if isinstance(part, str) else part for part in parts]}]


def seeing_model(template=TEMPLATE):
    """A model of bytes. The middle token of its placeholder is not marked special, as some real ones' are not."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    import unspool

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: id for id, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>"])
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>", "<|image_pad|>"])
    return unspool.load(tokenizer, unspool.get_format("hermes", "think"), chat_template=template)
