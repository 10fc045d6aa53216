"""Streamers and parsers for local generation, with the names and arguments of OpenVINO GenAI's."""

from unspool.streamers.adapters import for_openvino, for_transformers
from unspool.streamers.base import StreamerBase, StreamingStatus
from unspool.streamers.events import EventStreamer, generate_in_thread
from unspool.streamers.incremental import (
    DeepSeekR1ReasoningIncrementalParser,
    IncrementalParser,
    Phi4ReasoningIncrementalParser,
    ReasoningIncrementalParser,
    ToolCallIncrementalParser,
)
from unspool.streamers.messages import TextParserStreamer
from unspool.streamers.parsers import (
    DeepSeekR1ReasoningParser,
    Llama3JsonToolParser,
    Llama3PythonicToolParser,
    Parser,
    Phi4ReasoningParser,
    ReasoningParser,
    parse_texts,
)
from unspool.streamers.text import TextStreamer

__all__ = [
    "DeepSeekR1ReasoningIncrementalParser",
    "DeepSeekR1ReasoningParser",
    "EventStreamer",
    "IncrementalParser",
    "Llama3JsonToolParser",
    "Llama3PythonicToolParser",
    "Parser",
    "Phi4ReasoningIncrementalParser",
    "Phi4ReasoningParser",
    "ReasoningIncrementalParser",
    "ReasoningParser",
    "StreamerBase",
    "StreamingStatus",
    "TextParserStreamer",
    "TextStreamer",
    "ToolCallIncrementalParser",
    "for_openvino",
    "for_transformers",
    "generate_in_thread",
    "parse_texts",
]
