"""Our classes and OpenVINO GenAI's on the same inputs. Each difference here is in docs/integrations/openvino.md."""

import inspect
import re

import pytest

import unspool.streamers as ours
from tests.support.needs import need
from tests.support.vocabularies import (
    MULTILINGUAL,
    SMOLLM,
    hub_tokenizer,
    openvino_genai,
    openvino_tokenizer,
    vocabulary_of,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def theirs():
    return openvino_genai()


@pytest.fixture(scope="module")
def both(theirs, tmp_path_factory):
    """Each library with its tokenizer."""
    original = need("transformers").AutoTokenizer.from_pretrained(SMOLLM)
    return (theirs, openvino_tokenizer(original, tmp_path_factory.mktemp("openvino"))), (ours, vocabulary_of(SMOLLM))


def whole(library, name, arguments, text):
    message = {"content": text}
    getattr(library, name)(*arguments).parse(message)
    return message


def streamed(library, tokenizer, name, arguments, text):
    class Streamer(library.TextParserStreamer):
        def write(self, message):  # theirs crashes without one
            return library.StreamingStatus.RUNNING

    streamer = Streamer(tokenizer, [getattr(library, name.replace("Parser", "IncrementalParser"))(*arguments)])
    for id in hub_tokenizer(SMOLLM).encode(text).ids:
        streamer._write([id])
    streamer.end()
    return {"reasoning_content": ""} | dict(streamer.get_parsed_message())


def test_names_arguments_and_defaults(theirs):
    assert {status.name: status.value for status in ours.StreamingStatus} == {
        name: int(status) for name, status in theirs.StreamingStatus.__members__.items()
    }
    names = [name for name in dir(theirs) if name.endswith("Parser")]
    assert len(names) == 10
    for name in [*names, "TextStreamer", "TextParserStreamer"]:
        their_class, our_class = getattr(theirs, name), getattr(ours, name)
        declared = their_class.__init__.__doc__.splitlines()[0]
        parameters = inspect.signature(our_class).parameters
        assert re.findall(r"(\w+): ", declared)[1:] == list(parameters), name
        for parameter, default in re.findall(r"(\w+): (?:bool|str) = ([^,)]+)", declared):
            assert repr(parameters[parameter].default) == default
        assert {method for method in dir(their_class) if not method.startswith("_")} <= set(dir(our_class))


@pytest.mark.parametrize("skip", [True, False])
def test_text_streamers_give_the_same_text(both, skip):
    texts = []
    for library, tokenizer in both:
        pieces = []
        streamer = library.TextStreamer(tokenizer, pieces.append, {"skip_special_tokens": skip})
        for id in hub_tokenizer(SMOLLM).encode(MULTILINGUAL + "<|im_end|>").ids:
            streamer.write(id)
        streamer.end()
        texts.append("".join(pieces))
    assert texts == [MULTILINGUAL + ("" if skip else "<|im_end|>")] * 2


def test_their_status_is_understood(theirs):
    streamer = ours.TextStreamer(vocabulary_of(SMOLLM), lambda text: theirs.StreamingStatus.CANCEL)
    assert streamer.write(100) is ours.StreamingStatus.CANCEL


@pytest.mark.parametrize(
    ("name", "arguments", "text"),
    [
        ("ReasoningParser", (), "<think>1 < 2 🤔</think>So yes."),
        ("ReasoningParser", (True, False), "<think>1 < 2 🤔</think>So yes."),
        ("ReasoningParser", (False, False), "1 < 2</think>So yes."),
        ("ReasoningParser", (True, False, "[THINK]", "[/THINK]"), "[THINK]Hm[/THINK]Yes"),
        ("Phi4ReasoningParser", (), "<think>Hm</think>Yes"),
        ("DeepSeekR1ReasoningParser", (), "Hm</think>Yes"),
        ("DeepSeekR1ReasoningParser", (), "Still thinking"),
    ],
)
def test_reasoning_is_the_same(theirs, both, name, arguments, text):
    messages = [whole(library, name, arguments, text) for library in (theirs, ours)]
    messages += [streamed(*side, name, arguments, text) for side in both]
    messages[-1].pop("problems", None)  # theirs has no such field
    assert messages[0]["reasoning_content"]
    assert messages == [messages[0]] * 4


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("Llama3JsonToolParser", '{"name": "f", "parameters": {"a": [1, "é"]}}'),
        ("Llama3JsonToolParser", '<|python_tag|>{"name": "f", "parameters": {}}<|eom_id|>'),
        ("Llama3JsonToolParser", 'Let me look. {"name": "f", "parameters": {"a": 1}}'),
        ("Llama3JsonToolParser", "No call."),
        ("Llama3PythonicToolParser", '[f(city="New York, NY", unit="celsius")]<|eom_id|>'),
        ("Llama3PythonicToolParser", 'Let me look. [f(a="x")]'),
        ("Llama3PythonicToolParser", "No call."),
    ],
)
def test_calls_are_the_same(theirs, name, text):
    assert whole(ours, name, (), text) == whole(theirs, name, (), text)


@pytest.mark.parametrize(
    ("arguments", "text", "their_fields", "our_fields"),
    [
        ((True, False), "<think>\nHm\n</think>\n\nYes", ("\nHm\n", "\n\nYes"), ("Hm", "Yes")),
        ((False, False), "<think>Hm</think>Yes", ("<think>Hm", "Yes"), ("Hm", "Yes")),
        ((True, False), "Use <think>x</think> tags", ("x", "Use  tags"), ("", "Use <think>x</think> tags")),
        ((True, False), "<think>Hm", ("", "<think>Hm"), ("Hm", "")),
    ],
)
def test_where_whole_reasoning_differs(theirs, arguments, text, their_fields, our_fields):
    messages = [whole(library, "ReasoningParser", arguments, text) for library in (theirs, ours)]
    assert [(message["reasoning_content"], message["content"]) for message in messages] == [their_fields, our_fields]


@pytest.mark.parametrize(
    ("text", "their_fields", "our_fields"),
    [("Just an answer.", ("", ""), ("", "Just an answer.")), ("<think>a </thi", ("a ", ""), ("a </thi", ""))],
)
def test_where_theirs_lose_streamed_text(both, text, their_fields, our_fields):
    messages = [streamed(*side, "ReasoningParser", (True, False), text) for side in both]
    assert [(message["reasoning_content"], message["content"]) for message in messages] == [their_fields, our_fields]


@pytest.mark.parametrize(
    ("text", "their_calls", "our_calls"),
    [
        ('[f(a="x"), g(b="y")]', [("f", {"a": "x", "b": "y"})], [("f", {"a": "x"}), ("g", {"b": "y"})]),
        ("[f(a=2, b='y')]", [("f", {})], [("f", {"a": 2, "b": "y"})]),
        ("See [1].", [("1", {})], []),
    ],
)
def test_where_pythonic_calls_differ(theirs, text, their_calls, our_calls):
    found = [whole(library, "Llama3PythonicToolParser", (), text).get("tool_calls", []) for library in (theirs, ours)]
    assert [[(call["name"], call["arguments"]) for call in calls] for calls in found] == [their_calls, our_calls]


def test_where_json_calls_differ(theirs):
    def calls(library, text):
        return whole(library, "Llama3JsonToolParser", (), text).get("tool_calls")

    two = '{"name": "f", "parameters": {}}; {"name": "g", "parameters": {}}'
    for text in (two, "A set {a}."):
        with pytest.raises(RuntimeError):
            calls(theirs, text)
    assert calls(ours, two) == [{"name": "f", "parameters": {}}, {"name": "g", "parameters": {}}]
    assert calls(ours, "A set {a}.") is None
    assert (calls(theirs, '{"a": 1}'), calls(ours, '{"a": 1}')) == ([{"a": 1}], None)
