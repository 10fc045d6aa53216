"""The tokenizer files that every contender reads."""

from functools import cache
from importlib.metadata import distribution
from pathlib import Path

from environment import HOME

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]


@cache
def smollm2(markers: bool = True) -> Path:
    """A folder with SmolLM2's tokenizer. With `markers` it has Qwen's added tokens; without, they are spelled out."""
    folder = HOME / "tokenizers" / ("smollm2-markers" if markers else "smollm2")
    if not (folder / "tokenizer.json").exists():
        from transformers import AutoConfig, AutoTokenizer

        AutoConfig.from_pretrained(MODEL).save_pretrained(folder)
        tokenizer = AutoTokenizer.from_pretrained(MODEL)
        tokenizer.add_tokens(MARKERS if markers else [])
        tokenizer.save_pretrained(folder)
    return folder


def llama3() -> Path:
    """Llama 3's 128,000 tokens as a `tokenizer.json`."""
    path = HOME / "tokenizers/llama3/tokenizer.json"
    if not path.exists():
        from transformers.convert_slow_tokenizer import TikTokenConverter

        ranks = distribution("llama-models").locate_file("llama_models/llama3/tokenizer.model")
        path.parent.mkdir(parents=True, exist_ok=True)
        TikTokenConverter(str(ranks), extra_special_tokens=[]).converted().save(str(path))
    return path
