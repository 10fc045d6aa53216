"""What a model says about its tokenizer, wherever it says it, and the `Vocabulary` that results."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from unspool.decoding.checkpoint import Checkpoint, FrozenMap
from unspool.decoding.rules import DecodingRules
from unspool.decoding.vocabulary import Vocabulary

# A model may have more ids than its tokenizer has tokens, but not by this many.
_MOST_UNNAMED_IDS = 1 << 20


class AddedToken(NamedTuple):
    """A token that is matched by its spelling. If it is `normalized`, the normalizer applies to that."""

    text: str
    special: bool
    normalized: bool = False


@dataclass
class TokenizerSettings:
    """What a model says about its tokenizer, besides the tokens.

    It is gathered from the config files first. The tokenizer file's reader then fills in what they left out.
    """

    added_tokens: dict[int, AddedToken] = field(default_factory=dict)
    # Special tokens by role, such as "bos_token", and those that have none.
    named_tokens: dict[str, str] = field(default_factory=dict)
    unnamed_tokens: list[str] = field(default_factory=list)
    end_ids: set[int] = field(default_factory=set)
    # Ids that end a generation only if they are special tokens.
    doubtful_end_ids: set[int] = field(default_factory=set)
    clean_up_spaces: bool = False
    clean_up_bpe_spaces: bool = False
    chat_templates: dict[str, str] = field(default_factory=dict)
    response_template: dict[str, Any] | None = None
    model_type: str = ""
    sampling: dict[str, float] = field(default_factory=dict)
    vocab_size: int | None = None
    is_matryoshka: bool = False
    # Roles that only the tokenizer file gives. Unlike the config files', they make no token special.
    suggested_tokens: dict[str, str] = field(default_factory=dict)
    snapshot: bytes = b""

    def special_ids(self) -> frozenset[int]:
        listed = {*self.named_tokens.values(), *self.unnamed_tokens}
        return frozenset(id for id, token in self.added_tokens.items() if token.special or token.text in listed)

    def vocabulary(self, rules: DecodingRules, tokenizer_file: Path | None) -> Vocabulary:
        """Join the settings and a tokenizer's rules into a `Vocabulary`."""
        rules = replace(rules, special_ids=self.special_ids())
        added = {token.text: id for id, token in sorted(self.added_tokens.items()) if token.text}
        named = self.suggested_tokens | self.named_tokens
        end_ids = {id for id in self.end_ids if 0 <= id < len(rules.pieces) + _MOST_UNNAMED_IDS}
        end_ids |= self.doubtful_end_ids & rules.special_ids
        if (eos_token := named.get("eos_token")) in added:
            end_ids.add(added[eos_token])
        checkpoint = Checkpoint(
            chat_templates=FrozenMap(self.chat_templates),
            special_tokens=FrozenMap(named),
            model_type=self.model_type,
            response_template=self.response_template,
            tokenizer_file=tokenizer_file,
            sampling=FrozenMap(self.sampling),
            vocab_size=self.vocab_size,
            is_matryoshka=self.is_matryoshka,
        )
        return Vocabulary(rules, added, frozenset(end_ids), checkpoint, self.snapshot)
