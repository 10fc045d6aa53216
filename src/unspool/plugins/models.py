"""The `Model` for a host's tokenizer."""

import logging
import os
from typing import Any

from unspool.cli.options import load_model
from unspool.errors import InputError
from unspool.model import Model

_log = logging.getLogger("unspool")
_models: dict[tuple[str, str | None], Model] = {}


def model_for(tokenizer: Any, chat_template: str | None = None) -> Model:
    """It is loaded once in a process: a host makes several parsers for each request, and copies its tokenizer."""
    if tokenizer is None:
        raise InputError("unspool needs the model's tokenizer. Start the server without --skip-tokenizer-init.")
    key = (tokenizer.name_or_path, chat_template)
    if key not in _models:
        _models[key] = _load(tokenizer, chat_template)
    return _models[key]


def _load(tokenizer: Any, chat_template: str | None) -> Model:
    calls, reasoning = os.environ.get("UNSPOOL_TOOL_CALL_PARSER"), os.environ.get("UNSPOOL_REASONING_PARSER")
    model = load_model(_source(tokenizer), calls or None, reasoning or None, chat_template=chat_template)
    if not model.format.reads_calls:
        _log.warning("unspool knows no format for this model's tool calls. Name one in UNSPOOL_TOOL_CALL_PARSER.")
    return model


def _source(tokenizer: Any) -> object:
    """The live tokenizer where that tells all. One that decodes or renders in code is read from the model's files."""
    if hasattr(tokenizer, "backend_tokenizer") and tokenizer.chat_template:
        return tokenizer
    # vLLM wraps Mistral's.
    return getattr(tokenizer, "transformers_tokenizer", tokenizer.name_or_path)
