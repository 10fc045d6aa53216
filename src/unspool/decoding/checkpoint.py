"""What comes with a tokenizer besides its tokens."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")


class FrozenMap(Mapping[str, T]):
    """A mapping that cannot be changed and, unlike `MappingProxyType`, can be pickled."""

    def __init__(self, items: Mapping[str, T] | None = None) -> None:
        self._items = dict(items or {})

    def __getitem__(self, key: str) -> T:
        return self._items[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __repr__(self) -> str:
        return repr(self._items)


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """What the model's files say about talking to it. Whatever they leave out is empty."""

    # Jinja sources by name; the unnamed one is "default".
    chat_templates: Mapping[str, str] = field(default_factory=FrozenMap, repr=False)
    # The variables that transformers gives a chat template, such as "bos_token".
    special_tokens: Mapping[str, str] = field(default_factory=FrozenMap)
    model_type: str = ""
    response_template: dict[str, Any] | None = None
    # The file that the tokens were read from; None for a live tokenizer.
    tokenizer_file: Path | None = None
    # Defaults for "temperature", "top_p", "top_k" (0 is no limit), "min_p", "repetition_penalty" and "max_tokens".
    sampling: Mapping[str, float] = field(default_factory=FrozenMap)
    # How many ids the model has logits for. Padding often makes that more than the tokenizer has tokens.
    vocab_size: int | None = None
    # Whether it was trained so that the start of an embedding can stand for the whole.
    is_matryoshka: bool = False

    @property
    def bos_token(self) -> str:
        return self.special_tokens.get("bos_token", "")

    @property
    def eos_token(self) -> str:
        return self.special_tokens.get("eos_token", "")
