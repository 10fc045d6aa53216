"""What a client asks for, in any protocol. A reader checks each value as it makes it, and nothing checks it again.

Templates print tools, calls and unknown keys as they were sent, so those values also keep the client's own JSON.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Final, Literal

from msgspec import Struct, field

from unspool.chat.image_files import Image
from unspool.chat.sampling import SamplingFields
from unspool.signatures import Json

Role = Literal["system", "developer", "user", "assistant", "tool"]
MediaKind = Literal["image", "audio", "video", "file"]

# How Mistral and DeepSeek, and Kimi, mark a last message as one to be continued.
PREFILL_FLAGS: Final = ("prefix", "partial")


# Keys of a message whose values are in the fields of a `ChatMessage`.
READ_KEYS: Final = frozenset({"refusal", "function_call", "tool_calls", "reasoning", "reasoning_content"})


class Text(Struct, frozen=True, gc=False):
    text: str


class Media(Struct, frozen=True, gc=False):
    """A part that is not text. `url` is as the client wrote it, with base64 made a data URL; it is never fetched.

    An `image` is there once it has been read, which is only for a model that can see.
    """

    kind: MediaKind
    url: str | None
    param: str
    image: Image | None = None


Part = Text | Media


class Call(Struct, frozen=True):
    """A call in the history. `arguments` are text, which need not be valid JSON, or a value that JSON can hold."""

    id: str
    name: str
    arguments: object
    given: Json = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        """The call in OpenAI's shape, with its keys in the order given."""
        function = {**(self.given.get("function") or {}), "name": self.name, "arguments": self.arguments}
        if not self.given:
            return {"id": self.id, "type": "function", "function": function}
        return {**self.given, "id": self.id, "function": function}


class ChatMessage(Struct, frozen=True):
    """One message. Only an assistant's has `calls`, and a tool's result names its call in `call_id`."""

    role: Role
    content: tuple[Part, ...] = ()
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    call_id: str | None = None
    given: Json = field(default_factory=dict)

    @property
    def text(self) -> str:
        """The content for a model that takes only text: its parts a line apart, with a note for each that is not."""
        if len(self.content) == 1 and type(only := self.content[0]) is Text:
            return only.text
        return "\n".join([self._text_of(part) for part in self.content])

    @property
    def is_prefill(self) -> bool:
        """Whether the message itself says that the model is to continue it."""
        for flag in PREFILL_FLAGS:
            if self.given.get(flag) is True:
                return True
        return False

    def to_dict(self) -> dict[str, Any]:
        """The message in OpenAI's shape, with text for content, and with its other keys as they were given."""
        message = {key: value for key, value in self.given.items() if value is not None and key not in READ_KEYS}
        message["role"] = self.role
        message["content"] = self.text
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.calls:
            message["tool_calls"] = [call.to_dict() for call in self.calls]
        if self.call_id is not None:
            message["tool_call_id"] = self.call_id
        return message

    def _text_of(self, part: Part) -> str:
        if isinstance(part, Text):
            return part.text
        return f"[The {self.role}'s {part.kind} is left out, since this model is given only text.]"


class Tool(Struct, frozen=True):
    """A function that the model may call. `definition` is the tool in OpenAI's shape, as a template prints it.

    A `strict` tool's calls must match its schema. One that only `wants_grammar` is constrained, but promises nothing.
    For a protocol's built-in tool, `can_run` tells whether a client could take a call's arguments.
    """

    name: str
    parameters: Json | None
    definition: Json
    strict: bool = False
    wants_grammar: bool = False
    can_run: Callable[[str], bool] | None = None


class ToolChoice(Struct, frozen=True):
    """Whether the model must call a tool. `names` are the only ones that it may call; None stands for all."""

    mode: Literal["none", "auto", "required"] = "auto"
    names: tuple[str, ...] | None = None
    parallel: bool = True


class AnswerFormat(Struct, frozen=True):
    """The demand for an answer in JSON. With no `schema` any object will do. `param` is the client's field."""

    schema: Json | None = None
    name: str = ""
    description: str = ""
    strict: bool = False
    param: str = "response_format"


class Thinking(Struct, frozen=True):
    """What a request says about reasoning. None leaves each to the server and the template.

    `budget` is in tokens, and -1 is no limit. With `keeps_earlier`, earlier turns' reasoning stays in the prompt.
    """

    enabled: bool | None = None
    effort: str | None = None
    budget: int | None = None
    keeps_earlier: bool | None = None


class FieldNames(Struct, frozen=True):
    """What the client's protocol calls the fields that an error may have to name after the request is read."""

    messages: str = "messages"
    stop: str = "stop"


class GenerationRequest(Struct, frozen=True, kw_only=True):
    """What all requests for generated text have. `logprobs` is how many alternatives go with each token's."""

    model: str | None = None
    stream: bool = False
    include_usage: bool = False
    n: int = 1
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    logprobs: int | None = None
    return_token_ids: bool = False
    sampling: SamplingFields = SamplingFields()
    answer: AnswerFormat | None = None
    names: FieldNames = FieldNames()


class CompletionRequest(GenerationRequest, frozen=True, kw_only=True):
    """A request to continue raw prompts, each a text or a list of token ids."""

    prompts: list[object]
    echo: bool = False
    add_special_tokens: bool = True


class ChatRequest(GenerationRequest, frozen=True, kw_only=True):
    """A request for an assistant's turn. `variables` are the chat template's.

    Without `streams_calls`, the reply has no form for a part of a call, so each is buffered until it is complete.
    `has_images` says that the messages have some that have been read.
    """

    messages: list[ChatMessage]
    tools: list[Tool] = field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking = Thinking()
    variables: Json = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    streams_calls: bool = True
    has_images: bool = False

    @property
    def continues_message(self) -> bool:
        """Whether the model is to go on from the last message's text."""
        return self.continue_final_message or self.messages[-1].is_prefill


def call_ids(messages: Iterable[ChatMessage]) -> Iterator[str]:
    """The ids of all the calls in a history."""
    return (call.id for message in messages for call in message.calls)


def callable_tools(tools: list[Tool], choice: ToolChoice) -> list[Tool]:
    """The tools that the choice lets the model call."""
    if choice.mode == "none":
        return []
    if choice.names is None:
        return tools
    names = set(choice.names)
    return [tool for tool in tools if tool.name in names]
