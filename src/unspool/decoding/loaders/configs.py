"""The config files and chat templates that transformers saves beside a tokenizer."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from unspool.decoding.loaders.chat_templates import named_templates, template_files
from unspool.decoding.loaders.reading import Unreadable, as_json, as_text, expect, optional, reading, required
from unspool.decoding.loaders.sampling import sampling_from_config
from unspool.decoding.loaders.settings import AddedToken, TokenizerSettings

CLEAN_UP_BPE_SPACES = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"


def read_configs(folder: Path) -> TokenizerSettings:
    """Gather the settings from whichever of the files a folder has."""
    settings = TokenizerSettings()
    for name, read in CONFIG_READERS.items():
        with reading(folder / name):
            if (folder / name).is_file():
                read(as_json(as_text((folder / name).read_bytes())), settings)
    settings.chat_templates = template_files(folder) or settings.chat_templates
    return settings


def _read_generation_config(config: dict[str, Any], settings: TokenizerSettings) -> None:
    settings.end_ids |= _end_ids(config)
    settings.sampling = sampling_from_config(config)


def _read_model_config(config: dict[str, Any], settings: TokenizerSettings) -> None:
    settings.model_type = optional(config, "model_type", "")
    settings.vocab_size = _vocab_size(config)
    settings.is_matryoshka = bool(config.get("is_matryoshka") or config.get("matryoshka_dimensions"))
    end_ids = _end_ids(config) or _end_ids(optional(config, "text_config", {}))
    if settings.end_ids:
        # Generation does not look here once it has a config of its own, so these may be another tokenizer's.
        settings.doubtful_end_ids |= end_ids
    else:
        settings.end_ids |= end_ids


def _vocab_size(config: dict[str, Any]) -> int | None:
    """Find the size of the language model's output layer. A multimodal model's config has it in a section."""
    for section in ("text_config", "llm_config", "language_config", "thinker_config", "decoder"):
        inner = config.get(section)
        if isinstance(inner, dict) and (size := _vocab_size(inner)):
            return size
    for key in ("vocab_size", "padded_vocab_size"):
        size = config.get(key)
        if type(size) is int and size > 0:
            return size
    return None


def _end_ids(config: dict[str, Any]) -> set[int]:
    value = config.get("eos_token_id")
    if value is None:
        return set()
    values = value if isinstance(value, list) else [value]
    return {id for id in values if expect(id, int, '"eos_token_id"') >= 0}


def _read_processor_template(config: dict[str, Any], settings: TokenizerSettings) -> None:
    settings.chat_templates = named_templates(config.get("chat_template"))


def _read_added_tokens(config: dict[str, Any], settings: TokenizerSettings) -> None:
    for text, id in config.items():
        settings.added_tokens[expect(id, int, f"the id of {text!r}")] = AddedToken(_spelling(text), special=False)


def _read_special_tokens(config: dict[str, Any], settings: TokenizerSettings) -> None:
    """Read the special tokens that have a role, such as "bos_token", and those that have none."""
    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
    if isinstance(extra, dict):
        config = config | extra
    for role, value in config.items():
        if role.endswith("_token") and isinstance(value, str | dict):
            settings.named_tokens[role] = _spelling(value)
    if isinstance(extra, list):
        settings.unnamed_tokens += map(_spelling, extra)


def _spelling(token: object) -> str:
    if isinstance(token, dict):
        return required(token, "content", str)
    return expect(token, str, "a special token")


def _read_tokenizer_config(config: dict[str, Any], settings: TokenizerSettings) -> None:
    _read_special_tokens(config, settings)
    for id, entry in optional(config, "added_tokens_decoder", dict[str, Any]()).items():
        if not (id.isascii() and id.isdigit() and len(id) < 10):
            raise Unreadable(f'"added_tokens_decoder" has the key {id!r}, which is not a token id')
        settings.added_tokens[int(id)] = added_token(entry)
    settings.clean_up_spaces = bool(config.get("clean_up_tokenization_spaces"))
    settings.clean_up_bpe_spaces = bool(config.get(CLEAN_UP_BPE_SPACES))
    settings.chat_templates = named_templates(config.get("chat_template")) or settings.chat_templates
    settings.response_template = optional(config, "response_template", dict[str, Any]()) or None


def added_token(entry: object) -> AddedToken:
    """Read an entry of "added_tokens" or "added_tokens_decoder"."""
    fields = expect(entry, dict, "an added token")
    special, normalized = optional(fields, "special", False), optional(fields, "normalized", False)
    return AddedToken(required(fields, "content", str), special, normalized)


# In this order: where two say the same thing, the later one counts.
CONFIG_READERS: dict[str, Callable[[dict[str, Any], TokenizerSettings], None]] = {
    "generation_config.json": _read_generation_config,
    "config.json": _read_model_config,
    "chat_template.json": _read_processor_template,
    "added_tokens.json": _read_added_tokens,
    "special_tokens_map.json": _read_special_tokens,
    "tokenizer_config.json": _read_tokenizer_config,
}
