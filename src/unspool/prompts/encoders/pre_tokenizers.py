"""What each name in a GGUF file's `tokenizer.ggml.pre` stands for in llama.cpp.

The patterns split as llama.cpp does, also where that is not quite as the model's tokenizer.json does.
"""

from typing import NamedTuple


class PreTokenizer(NamedTuple):
    # Each pattern cuts the words of the one before at both ends of its matches. With none, as in Gemma 4, the words
    # are lines, and tokens are spelled in characters, not bytes.
    splits: tuple[str, ...]
    # Whether a word that is a token is taken whole.
    ignores_merges: bool = False
    # Whether a text starts with BOS, if the file does not say.
    adds_bos: bool = False


_CONTRACTION = r"'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
# Groups of three from the right. The first stays with the text before it.
_THOUSANDS = r"(?<=\p{N})\p{N}{3}|\P{N}*+\p{N}{1,3}(?=(?:\p{N}{3})*+(?!\p{N}))|\P{N}+"

_GPT2 = r"'(?:[stmd]|[rv]e|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _gpt4(digits: str, letters: str = r"\p{L}+", signs: str = rf"{_SIGNS}[\r\n]*") -> str:
    return "|".join((_CONTRACTION, _LEAD + letters, digits, signs, _SPACES))


def _o200k(digits: str, ending: str = f"(?:{_CONTRACTION})?", cased: bool = True) -> str:
    # llama.cpp knows the case of ASCII letters only.
    upper, lower = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
    words = (f"{upper}*{lower}+", f"{upper}+") if cased else (r"[\p{L}\p{M}]+",)
    return "|".join((*(_LEAD + word + ending for word in words), digits, rf"{_SIGNS}[\r\n/]*", _SPACES))


_HAN = "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002a6df\U0002a700-\U0002ebef\U0002f800-\U0002fa1f"
_KIMI = "|".join(
    (f"[{_HAN}]+", rf"{_LEAD}[\p{{L}}&&[^{_HAN}]]+(?:{_CONTRACTION})?", _DIGITS, rf"{_SIGNS}[\r\n]*", _SPACES)
)

_HAN_AND_KANA = "[\u4e00-\u9fa5\u3040-\u30ff]+"
_DEEPSEEK_V3 = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES
_DEEPSEEK_SCRIPTS = "[\u0800-\u9fa5\uac00-\ud7ff&&\\S]+"
_DEEPSEEK_LETTERS = (
    "\\s?[A-Za-z\xb5\xc0-\xd6\xd8-\xf6\xf8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373\u0376\u0377"
    "\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f\u0531-\u0556"
    "\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a"
    "\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4"
    "\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc"
    "\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139\u213c-\u213f"
    "\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b"
    "\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a"
    "\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2\U00010cc0-\U00010cf2"
    "\U000118a0-\U000118df\U0001e900-\U0001e943]+"
)
_DEEPSEEK_SIGNS = "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3001\u3002]+"
_AFMOE_SCRIPTS = (
    "[\u0e40-\u0eff\u1000-\u109f\u1100-\u11ff\u1780-\u17ff\u2f00-\u2fdf\u3040-\u30ff\u3400-\u4dbf\u4e00-\ufaff"
    "\uff65-\uff9f]+"
)

_BY_NAMES = {
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling gigachat a.x-4.0 mellum exaone4": PreTokenizer((_GPT2,)),
    "starcoder refact command-r smollm codeshell exaone minerva-7b mellum2": PreTokenizer((_DIGIT, _GPT2)),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 lfm2": PreTokenizer((_gpt4(_DIGITS),), True, True),
    "dbrx smaug-bpe chatglm-bpe": PreTokenizer((_gpt4(_DIGITS),)),
    "glm4 glm5": PreTokenizer((_gpt4(_DIGITS),), True),
    "minicpm5": PreTokenizer((_DIGITS, _gpt4(r"\p{N}+")), True),
    "k2-horizon": PreTokenizer((_gpt4(_DIGITS, "[\\p{L}\\p{M}\u200c\u200d]+"),)),
    "qwen2 deepseek-r1-qwen stablelm2 hunyuan solar-open grok-2 kormo megrez": PreTokenizer((_gpt4(_DIGIT),)),
    "bailingmoe bailingmoe2 llada-moe": PreTokenizer((_gpt4(_DIGIT),)),
    "qwen35": PreTokenizer((_gpt4(_DIGIT, r"[\p{L}\p{M}]+", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"),)),
    "seed-coder": PreTokenizer((_gpt4(_DIGIT, signs=_SIGNS),)),
    "laguna": PreTokenizer((r"\n+", _gpt4(_DIGIT))),
    "exaone-moe": PreTokenizer((_gpt4(_DIGIT, r"\p{L}(?:[\p{L}\p{M}]++| \p{L})*+", rf"{_SIGNS}[\r\n/]?"),)),
    "tekken pixtral": PreTokenizer((_o200k(_DIGIT, ending=""),), True, True),
    "gpt-4o llama4 kanana2 minimax-m2": PreTokenizer((_o200k(_DIGITS),)),
    "inkling2": PreTokenizer((_o200k(_DIGITS),), True),
    "tiny_aya cohere2moe": PreTokenizer((_THOUSANDS, _o200k(_DIGITS, cased=False))),
    "kimi-k2": PreTokenizer((_KIMI,)),
    "deepseek-v3 hunyuan-dense hy_v4 joyai-llm": PreTokenizer((_DIGITS, _HAN_AND_KANA, _DEEPSEEK_V3)),
    "afmoe": PreTokenizer((_THOUSANDS, _AFMOE_SCRIPTS, _DEEPSEEK_V3)),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_SCRIPTS, _DIGIT)),
    "deepseek-llm": PreTokenizer(
        (r"[\r\n]", _DEEPSEEK_LETTERS, _DEEPSEEK_SIGNS, r"(?<!\s)\s++(?!\S)", _DEEPSEEK_SCRIPTS, r"\p{N}+")
    ),
    "gemma4": PreTokenizer(()),
}
PRE_TOKENIZERS = {name: entry for names, entry in _BY_NAMES.items() for name in names.split()}
