"""The `Model` for a host's tokenizer."""

import logging
import os
from typing import Any

from unspool.cli.options import load_model
from unspool.errors import InputError
from unspool.model import Model
from unspool.plugins.hosts import host_flags

_log = logging.getLogger("unspool")
_models: dict[tuple[str, int, str | None], Model] = {}


def model_for(tokenizer: Any, chat_template: str | None = None) -> Model:
    """It is loaded once in a process: a host makes several parsers for each request, and copies its tokenizer."""
    if tokenizer is None:
        raise InputError("unspool needs the model's tokenizer. Start the server without --skip-tokenizer-init.")
    tokenizer = getattr(tokenizer, "transformers_tokenizer", tokenizer)  # vLLM wraps Mistral's
    key = (str(tokenizer.name_or_path), tokenizer.vocab_size, chat_template)  # some have no name
    if key not in _models:
        _models[key] = _load(tokenizer, chat_template)
    return _models[key]


def _load(tokenizer: Any, chat_template: str | None) -> Model:
    source, revision = tokenizer, None
    if not _tells_all(tokenizer):
        source = str(tokenizer.name_or_path)
        if not os.path.exists(source):
            revision = host_flags().get("tokenizer-revision") or host_flags().get("revision")
    calls, reasoning = os.environ.get("UNSPOOL_TOOL_CALL_PARSER"), os.environ.get("UNSPOOL_REASONING_PARSER")
    model = load_model(source, calls or None, reasoning or None, revision, chat_template)
    if not model.format.reads_calls:
        _log.warning("unspool knows no format for this model's tool calls. Name one in UNSPOOL_TOOL_CALL_PARSER.")
    return model


def _tells_all(tokenizer: Any) -> bool:
    """Whether the live tokenizer will do. One that decodes or renders in code is read from the model's files."""
    is_mistrals = hasattr(getattr(tokenizer, "tokenizer", None), "instruct_tokenizer")
    return is_mistrals or (hasattr(tokenizer, "backend_tokenizer") and bool(tokenizer.chat_template))
