"""Tokenizer objects of other libraries. They are known by their methods, so that none of those is imported."""

from pathlib import Path
from typing import Any

from unspool.decoding.files.configs import CLEAN_UP_BPE_SPACES, named_templates
from unspool.decoding.files.detect import read_tokenizer
from unspool.decoding.files.ranks import byte_rules
from unspool.decoding.files.reading import Unreadable, as_json
from unspool.decoding.files.sentencepiece import read_sentencepiece
from unspool.decoding.files.tokenizer_json import read_tokenizer_json
from unspool.decoding.openvino import read_openvino
from unspool.decoding.rules import Rules
from unspool.decoding.settings import AddedToken, Settings
from unspool.errors import InputError


def read_live(tokenizer: Any, settings: Settings) -> Rules:
    if hasattr(tokenizer, "apply_chat_template") and hasattr(tokenizer, "special_tokens_map"):
        return _read_transformers(tokenizer, settings)
    if hasattr(tokenizer, "to_str"):
        return _read_tokenizers(tokenizer, settings)
    if hasattr(tokenizer, "serialized_model_proto"):
        return _read_sentencepiece(tokenizer, settings)
    if hasattr(tokenizer, "token_byte_values"):
        return _read_tiktoken(tokenizer, settings)
    if hasattr(tokenizer, "get_original_chat_template"):
        return read_openvino(tokenizer, settings)
    raise InputError(
        f"Cannot load a vocabulary from an object of type {type(tokenizer).__name__}. Pass a Hub id, a folder, a "
        "tokenizer file, or a tokenizer of transformers, tokenizers, sentencepiece, tiktoken or OpenVINO GenAI."
    )


def _read_transformers(tokenizer: Any, settings: Settings) -> Rules:
    settings.named_tokens = {role: text for role, text in tokenizer.special_tokens_map.items() if isinstance(text, str)}
    settings.chat_templates = named_templates(getattr(tokenizer, "chat_template", None))
    settings.response_template = getattr(tokenizer, "response_template", None)
    settings.clean_up_spaces = bool(tokenizer.clean_up_tokenization_spaces)
    settings.clean_up_bpe_spaces = bool(getattr(tokenizer, CLEAN_UP_BPE_SPACES, False))
    if hasattr(tokenizer, "backend_tokenizer"):
        return _read_tokenizers(tokenizer.backend_tokenizer, settings)
    if hasattr(tokenizer, "sp_model"):
        settings.unnamed_tokens = list(tokenizer.all_special_tokens)
        added = tokenizer.added_tokens_decoder
        settings.added_tokens = {id: AddedToken(token.content, token.special) for id, token in added.items()}
        rules = _read_sentencepiece(tokenizer.sp_model, settings)
        # Some classes shift or reorder the ids of their model, in code that we cannot read.
        sample = [id for id in range(0, len(tokenizer.sp_model), 7) if id not in added]
        if tokenizer.convert_ids_to_tokens(sample) == tokenizer.sp_model.id_to_piece(sample):
            return rules
    if mistral := getattr(getattr(tokenizer, "tokenizer", None), "instruct_tokenizer", None):
        return read_tokenizer(Path(mistral.tokenizer.file_path), settings)
    raise Unreadable("it decodes in Python code of its own. Pass the model's Hub id or folder instead")


def _read_tokenizers(tokenizer: Any, settings: Settings) -> Rules:
    try:
        serialized = tokenizer.to_str()
    except Exception as error:  # the library raises nothing narrower
        raise Unreadable(f"it has a part written in Python, which cannot be read ({error})") from error
    return read_tokenizer_json(as_json(serialized), settings)


def _read_sentencepiece(processor: Any, settings: Settings) -> Rules:
    if not (model := processor.serialized_model_proto()):
        raise Unreadable("it has not loaded a model")
    return read_sentencepiece(model, settings)


def _read_tiktoken(encoding: Any, settings: Settings) -> Rules:
    for text in sorted(encoding.special_tokens_set):
        (id,) = encoding.encode(text, allowed_special="all")
        settings.added_tokens[id] = AddedToken(encoding.decode_single_token_bytes(id).decode(), special=True)
    if "<|endoftext|>" in encoding.special_tokens_set:
        settings.named_tokens["eos_token"] = "<|endoftext|>"
    return byte_rules({encoding.encode_single_token(piece): piece for piece in encoding.token_byte_values()}, settings)
