"""Token ids to text, with the rules of the model's own tokenizer."""

from unspool.decoding.checkpoint import Checkpoint
from unspool.decoding.decoder import Decoder
from unspool.decoding.loaders.sources import load_vocabulary
from unspool.decoding.vocabulary import Vocabulary

__all__ = ["Checkpoint", "Decoder", "Vocabulary", "load_vocabulary"]
