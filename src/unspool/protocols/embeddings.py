"""OpenAI's Embeddings: reading a request, and writing vectors as its response."""

import base64
import math
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Final

from msgspec import Struct

from unspool.chat.fields import PositiveCount, one_of
from unspool.errors import BackendError, RequestError
from unspool.protocols.fields import read_fields
from unspool.signatures import Json


class EmbeddingRequest(Struct, frozen=True):
    """`input` is as the client gave it."""

    model: str = ""
    input: Any = None
    encoding_format: str = "float"
    dimensions: PositiveCount | None = None
    add_special_tokens: bool = True


FIELDS: Final = frozenset(EmbeddingRequest.__struct_fields__)
REFUSED: Final = dict.fromkeys(("truncate_prompt_tokens", "lora_path", "cache_salt", "messages"), "Leave it out.")


def read_request(body: Json) -> EmbeddingRequest:
    request = read_fields(body, EmbeddingRequest)
    one_of(request.encoding_format, ("float", "base64"), "encoding_format")
    return request


@dataclass(frozen=True, slots=True)
class EmbeddingOutput:
    """The vector of the input at `index`: a sequence, array or tensor of floats."""

    index: int
    embedding: Any


class Embeddings:
    """The answer to one request, whose `inputs` are each a sequence of ids."""

    def __init__(self, request: EmbeddingRequest, inputs: Sequence[Sequence[int]]) -> None:
        self._model = request.model
        self._encoding = request.encoding_format
        self._dimensions = request.dimensions
        self._tokens = sum(map(len, inputs))
        self._count = len(inputs)

    def item(self, output: EmbeddingOutput) -> dict[str, Any]:
        if not 0 <= output.index < self._count:
            raise BackendError(f"The backend sent embedding {output.index}, but there are {self._count} inputs.")
        vector = output.embedding.tolist() if hasattr(output.embedding, "tolist") else list(output.embedding)
        if not _is_finite(vector):
            raise BackendError(f"The backend's embedding {output.index} is not a vector of finite numbers.")
        if self._dimensions is not None:
            vector = _shortened(vector, self._dimensions)
        embedding = vector if self._encoding == "float" else _base64(vector)
        return {"object": "embedding", "index": output.index, "embedding": embedding}

    def response(self, items: Mapping[int, object]) -> dict[str, Any]:
        """`items` are by their index."""
        if missing := [index for index in range(self._count) if index not in items]:
            raise BackendError(f"The backend sent no embedding for input {missing[0]}.")
        return self.around([items[index] for index in range(self._count)])

    def around(self, data: list[object]) -> dict[str, Any]:
        usage = {"prompt_tokens": self._tokens, "total_tokens": self._tokens}
        return {"object": "list", "data": data, "model": self._model, "usage": usage}


def _is_finite(vector: list[Any]) -> bool:
    try:
        return bool(vector) and math.isfinite(sum(vector))
    except TypeError:
        return False


def _shortened(vector: list[float], dimensions: int) -> list[float]:
    """As at OpenAI: the first dimensions, scaled to unit length."""
    if dimensions > len(vector):
        raise RequestError(f"dimensions can be at most {len(vector)} for this model.", "dimensions")
    kept = vector[:dimensions]
    length = math.hypot(*kept) or 1.0
    return [value / length for value in kept]


def _base64(vector: list[float]) -> str:
    return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
