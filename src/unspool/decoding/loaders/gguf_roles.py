"""Which tokens of a GGUF file have a role, such as ending a generation.

Files often leave these out or give them the wrong type, so llama.cpp also knows them by their spelling. We must agree
with it: it stops at its end tokens, and matches its control tokens in a prompt.
"""

from typing import Any

from unspool.decoding.loaders.reading import optional
from unspool.decoding.loaders.sentencepiece import Kind

# Each is the start of a key. "seperator" is the format's own spelling.
_ROLES = ("bos", "eos", "eot", "eom", "unknown", "seperator", "padding", "cls", "mask")
_DEFAULT_IDS = {"llama": {"unknown": 0, "bos": 1, "eos": 2}, "bert": {"unknown": 100, "bos": 101, "seperator": 102}}
_INFILL_SPELLINGS = {
    "fim_pre": "<|fim_prefix|> <fim-prefix> <fim_prefix> <｜fim▁begin｜> <PRE> ▁<PRE> <|code_prefix|> <|prefix|>",
    "fim_suf": "<|fim_suffix|> <fim-suffix> <fim_suffix> <｜fim▁hole｜> <SUF> ▁<SUF> <|code_suffix|> <|suffix|>",
    "fim_mid": "<|fim_middle|> <fim-middle> <fim_middle> <｜fim▁end｜> <MID> ▁<MID> <|code_middle|> <|middle|>",
    "fim_pad": "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]",
    "fim_rep": "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
    "fim_sep": "<|file_sep|> <|plamo:file_separator|>",
}
_OLDER_KEYS = {"fim_pre": "prefix", "fim_suf": "suffix", "fim_mid": "middle"}
_END_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_END_SPELLINGS = (
    *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|im_end|>", "<|ifm|im_end|>", "<|end|>", "<|return|>", "<|call|>"),
    *("<|calls|>", "<|flush|>", "<|endoftext|>", "<|end_of_text|>", "<end_of_turn>", "<end_of_utterance>", "</s>"),
    *("<EOT>", "_<EOT>", "[EOT]", "[EOS]", "<eos>", "<turn|>", "<|tool_response>", "<｜end▁of▁sentence｜>", "[e~["),
)


def role_ids(metadata: dict[str, Any], texts: list[str]) -> dict[str, int]:
    """Find the token of each role that the file gives, or that its kind of vocabulary implies."""
    defaults = _DEFAULT_IDS.get(optional(metadata, "model", ""), {})
    kinds = optional(metadata, "token_type", list[Any]())
    roles = {role: id for role, id in defaults.items() if kinds[id : id + 1] in ([Kind.CONTROL], [Kind.UNKNOWN])}
    for role in (*_ROLES, *_INFILL_SPELLINGS, *_OLDER_KEYS.values()):
        if 0 <= (id := optional(metadata, f"{role}_token_id", -1)) < len(texts):
            roles[role] = id
    return roles


def settle_roles(roles: dict[str, int], texts: list[str], kinds: list[int]) -> set[int]:
    """Find the end tokens, and correct `kinds` for the tokens that are known by their spelling."""
    infill = {role: spellings.split() for role, spellings in _INFILL_SPELLINGS.items()}
    known = {*_END_SPELLINGS, *(text for spellings in infill.values() for text in spellings)}
    ids = {text: id for id, text in enumerate(texts) if text in known}
    found: dict[str, int] = {}
    for role, spellings in infill.items():
        present = [ids[text] for text in spellings if text in ids]
        if present and role not in roles and _OLDER_KEYS.get(role) not in roles:
            found[role] = present[0]
    ends = {text: ids[text] for text in _END_SPELLINGS if text in ids}
    for id in (*found.values(), *ends.values()):
        kinds[id] = Kind.CONTROL
    ends |= {texts[id]: id for role, id in (found | roles).items() if role in _END_ROLES}

    # Where a turn is made of several messages, this ends only one of them.
    if ends.keys() & {"<|call|>", "<|calls|>"} and ends.keys() & {"<|return|>", "<|flush|>"}:
        ends.pop("<|end|>", None)
    # In these vocabularies it is the HTML tag.
    if "</s>" in ends and (ends.keys() & {"<|tool_response>", "<|plamo:eos|>"} or '<rfl:parameter name="' in texts):
        kinds[ends.pop("</s>")] = Kind.NORMAL
    return set(ends.values())
