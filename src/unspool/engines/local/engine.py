"""Runs the model on one thread, a step at a time.

Requests take turns step by step, so none waits for another to end. A step is taken only when the one before has been
consumed, which gives back-pressure and cancellation for nothing.
"""

import asyncio
import inspect
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    BatchFeature,
)

from unspool.backend import BackendOutput
from unspool.chat.engine_info import EngineInfo, Vision
from unspool.chat.sampling import Sampling
from unspool.engines.adapter import GeneratorClient, Outputs
from unspool.engines.errors import check_native, logger
from unspool.engines.local.constraints import Constraints
from unspool.engines.local.pooling import find_pooling
from unspool.engines.local.sampler import Sampler
from unspool.engines.local.vision import ImageProcessor
from unspool.errors import LoadError, RequestError

T = TypeVar("T")

# A long prompt is read in pieces, so that other streams get their turns in between.
_PROMPT_PIECE = 128


@dataclass(slots=True)
class _State:
    """What one generation carries from pass to pass.

    Some models note on themselves how far images have shifted the positions, where requests in turn would share it.
    """

    cache: object = None
    rope_deltas: object = None


class TransformersEngine(GeneratorClient):
    """Loads a hub id or a folder. A causal language model generates; any other model embeds."""

    def __init__(self, source: str | Path, revision: str | None = None) -> None:
        super().__init__()
        self._source, self._revision = str(source), revision
        self._images: ImageProcessor | None = None
        self._image_remedy = ""
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        try:
            config = AutoConfig.from_pretrained(self._source, revision=revision)
            self._pool = find_pooling(self._source, revision, config)
            loader: Any = AutoModel if self._pool else self._choose_loader(config)
            # Most CPUs only emulate half precision.
            model = loader.from_pretrained(
                self._source, revision=revision, dtype="auto" if accelerator else torch.float32
            )
        except (OSError, ValueError) as error:
            raise LoadError(f"transformers cannot load {self._source}: {error}") from error
        self._model = model.to(accelerator or "cpu").eval()
        self._config = config.get_text_config()
        parameters = inspect.signature(model.forward).parameters
        self._only_last = {"logits_to_keep": 1} if "logits_to_keep" in parameters else {}
        # transformers has renamed this argument.
        self._cache_name = "cache" if "cache" in parameters else "past_key_values"
        if not self._pool and self._cache_name not in parameters:
            raise LoadError(f"The embedded engine cannot run {type(model).__name__}. Choose another with --engine.")
        self._thread = ThreadPoolExecutor(1, "unspool-model")

    def _choose_loader(self, config: Any) -> Any:
        """The class for a model that generates. One that can see gets its processor, or else serves text alone."""
        if type(config) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return AutoModelForCausalLM
        try:
            self._images = ImageProcessor(self._source, self._revision)
        except (ImportError, OSError, ValueError) as error:
            logger.warning("The model is given no images, since its processor cannot be loaded: %s", error)
            self._image_remedy = "Its processor cannot be loaded, and the server's log says why"
            if "torchvision" in str(error).lower():
                self._image_remedy = "Its processor needs the package torchvision"
            if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING:
                return AutoModelForCausalLM
        return AutoModelForImageTextToText

    async def _generate(self, prompt: list[int], sampling: Sampling, index: int) -> Outputs:
        if self._pool:
            raise RequestError("This model makes embeddings and cannot generate. Use /v1/embeddings.", "model")
        check_native("The embedded engine", sampling, ["regex"])
        steps = self._steps(prompt, sampling, index)
        while True:
            if output := await self._run(next, steps):
                yield output
                if output.finish_reason is not None:
                    return

    async def embed(self, inputs: list[list[int]]) -> list[list[float]]:
        return [await self._run(self._embed, ids) for ids in inputs]

    async def info(self) -> EngineInfo:
        return EngineInfo(
            context_length=self._context_length,
            dialect="lark",
            vision=Vision() if self._images else None,
            image_remedy=self._image_remedy,
        )

    async def check_health(self) -> None:
        """A model that has loaded is ready."""

    async def _release(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    async def _run(self, work: Callable[[Any], T], argument: object) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, torch.inference_mode()(work), argument)

    def _steps(self, prompt: list[int], sampling: Sampling, index: int) -> Iterator[BackendOutput | None]:
        """An item for each pass through the model: None for a piece of the prompt, then the tokens."""
        constraint = None
        if sampling.is_constrained or "regex" in sampling.native:
            constraint = self._constraints.start(sampling)
        ends = {*self._end_ids, *sampling.stop_token_ids}
        sampler = Sampler(prompt, sampling, constraint, ends)
        state, expanded = _State(), None
        if sampling.images and self._images:
            prompt, inputs = self._images.expand(prompt, sampling.images, self._context_length)
            expanded = len(prompt)
            # In one pass, since a piece must not end inside an image.
            logits = self._forward(
                prompt, state, **BatchFeature(inputs).to(self._model.device, dtype=self._model.dtype)
            )
        else:
            for start in range(0, len(prompt), _PROMPT_PIECE):
                logits = self._forward(prompt[start : start + _PROMPT_PIECE], state)
                yield None
        room = (self._context_length or 2**31) - len(prompt)
        left = min(sampling.max_tokens or room, room)
        while True:
            token, logprobs = sampler.choose(logits)
            left -= 1
            reason = None
            if token in ends:
                reason = "stop"
            elif left <= 0:
                reason = "length"
            yield BackendOutput(index, [token], logprobs and [logprobs], None, reason, prompt_tokens=expanded)
            logits = self._forward([token], state)

    def _forward(self, ids: list[int], state: _State, **inputs: Any) -> torch.Tensor:
        """The last position's logits."""
        base = self._model.base_model
        if shifts_positions := hasattr(base, "rope_deltas"):
            base.rope_deltas = state.rope_deltas
        inputs |= {self._cache_name: state.cache, **self._only_last}
        result = self._model(self._tensor(ids), use_cache=True, **inputs)
        state.cache = getattr(result, self._cache_name)
        if shifts_positions:
            state.rope_deltas = base.rope_deltas
        logits: torch.Tensor = result.logits[0, -1].float().cpu()
        return logits

    def _embed(self, ids: list[int]) -> list[float]:
        if not self._pool:
            raise RequestError("This model generates text. Serve an embedding model for embeddings.", "model")
        vector = self._pool(self._model(self._tensor(ids)).last_hidden_state[0].float())
        return torch.nn.functional.normalize(vector, dim=0).tolist()

    def _tensor(self, ids: list[int]) -> torch.Tensor:
        return torch.tensor([ids], device=self._model.device)

    @cached_property
    def _context_length(self) -> int | None:
        positions: int | None = getattr(self._config, "max_position_embeddings", None)
        # RoBERTa and its kin number their positions from after the padding token's id.
        reserved = getattr(getattr(self._model, "embeddings", None), "padding_idx", -1) + 1
        return positions and positions - reserved

    @cached_property
    def _end_ids(self) -> list[int]:
        ids = self._model.generation_config.eos_token_id
        return [ids] if isinstance(ids, int) else list(ids or ())

    @cached_property
    def _constraints(self) -> Constraints:
        return Constraints(
            AutoTokenizer.from_pretrained(self._source, revision=self._revision), self._config.vocab_size, self._end_ids
        )
