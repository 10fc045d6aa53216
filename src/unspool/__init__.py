"""The output stage of LLM serving: token ids in; text, reasoning, tool calls and OpenAI responses out."""

from unspool.decoding import Decoder, Vocabulary, load_vocabulary
from unspool.errors import *
from unspool.events import CallArguments, CallEnd, CallStart, Content, Event, Reasoning
from unspool.formats import Format, get_format
from unspool.message import Message, Problem, Span, ToolCall
from unspool.parsing import MessageParser, parse
