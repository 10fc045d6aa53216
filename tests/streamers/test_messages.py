import json
import random
import re

import pytest

from tests.support.needs import need
from tests.support.vocabularies import (
    SMOLLM,
    gguf_vocabulary,
    hub_tokenizer,
    mistral_file,
    smollm_with,
    vocabulary_of,
)
from unspool.errors import FormatError, InputError
from unspool.formats import get_format
from unspool.formats.catalog import CALLS
from unspool.formats.writing import write_turn
from unspool.model import load
from unspool.streamers import (
    DeepSeekR1ReasoningIncrementalParser,
    IncrementalParser,
    ReasoningIncrementalParser,
    StreamingStatus,
    TextParserStreamer,
    ToolCallIncrementalParser,
)

CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "東京 🗼"}}\n</tool_call>'
TURN = f"<think>\nHm 🤔\n</think>\n\nLet me look.\n{CALL}"
WEATHER = ("weather", {"city": "東京 🗼"})
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]


class Recorder(TextParserStreamer):
    def __init__(self, parsers, tokenizer=None):
        super().__init__(tokenizer or vocabulary_of(SMOLLM), parsers)
        self.deltas = []

    def write(self, message):
        self.deltas.append(message)


def encode(text):
    return hub_tokenizer(SMOLLM).encode(text).ids


def run(streamer, ids, reason="stop"):
    for id in ids:
        streamer.feed(id)
    streamer.finish(reason)
    return streamer.get_parsed_message()


def summary(message):
    calls = [(call["name"], call["arguments"]) for call in message.get("tool_calls", [])]
    return message.get("reasoning_content"), message["content"], calls


CHAINS = {
    "names": lambda: ["think", "hermes"],
    "classes": lambda: [ReasoningIncrementalParser(keep_original_content=False), ToolCallIncrementalParser("hermes")],
    "format": lambda: [ToolCallIncrementalParser(get_format("hermes", "think"))],
}


@pytest.mark.parametrize("chain", CHAINS)
def test_reasoning_and_a_call_however_the_ids_are_cut(chain):
    streamer, ids, rng = Recorder(CHAINS[chain]()), encode(TURN + "<|im_end|>"), random.Random(1)
    for _ in range(20):
        cuts = sorted(rng.choices(range(len(ids)), k=6))
        streamer.deltas.clear()
        message = run(streamer, [ids[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)])
        assert summary(message) == ("Hm 🤔", "Let me look.", [WEATHER])
        assert "".join(delta["content"] for delta in streamer.deltas) == "Let me look."
        assert "".join(delta.get("reasoning_content", "") for delta in streamer.deltas) == "Hm 🤔"


@pytest.mark.parametrize("kind", ["special", "added"])
def test_markers_that_are_tokens(tmp_path, kind):
    tokenizer = smollm_with(tmp_path / "model", **{kind: MARKERS})
    message = run(Recorder(["think", "hermes"], tmp_path / "model"), tokenizer.encode(TURN + "<|im_end|>").ids)
    assert summary(message) == ("Hm 🤔", "Let me look.", [WEATHER])


@pytest.mark.parametrize("name", CALLS)
def test_calls_in_every_format(name):
    calls = [WEATHER, ("time", {"zone": "UTC"})]
    message = run(Recorder(["think", name]), encode(write_turn(get_format(name), calls=calls)))
    assert summary(message)[1:] == ("", calls)


@pytest.mark.parametrize("name", CALLS)
def test_a_call_formats_name_on_its_own_means_calls(name):
    message = run(Recorder([name]), encode(write_turn(get_format(name), calls=[WEATHER])))
    assert summary(message)[1:] == ("", [WEATHER])


@pytest.mark.parametrize(
    ("name", "thought"),
    [("mimo", "<think>So</think>"), ("granite", "Here is my thought process: So Here is my response:")],
)
def test_a_name_for_both_kinds_means_reasoning_before_a_call_formats_name(name, thought):
    assert summary(run(Recorder([name, "hermes"]), encode(thought + CALL))) == ("So", "", [WEATHER])


def test_two_names_make_one_parser_that_knows_a_rehearsal():
    assert summary(run(Recorder(["think", "hermes"]), encode(f"<think>{CALL}</think>No."))) == (CALL, "No.", [])
    assert summary(run(Recorder(["think", "hermes"]), encode(f"<think>So{CALL}"))) == ("So", "", [WEATHER])


def test_a_class_by_name():
    streamer = Recorder(["DeepSeekR1ReasoningIncrementalParser"])
    assert run(streamer, encode("a</think>b")) == {"content": "a</think>b", "reasoning_content": "a"}


def test_the_end_releases_what_each_parser_holds():
    assert summary(run(Recorder(CHAINS["classes"]()), encode("<think>a</thi"))) == ("a</thi", "", [])
    streamer = Recorder(CHAINS["classes"]())
    assert run(streamer, encode("See <tool_ca 🎉")[:-1])["content"] == "See <tool_ca \ufffd"
    assert run(streamer, encode("<thi"))["content"] == streamer.deltas[-1]["content"] == "<thi"


def test_a_call_that_was_cut_is_a_problem():
    message = run(Recorder(["hermes"]), encode(CALL[:30]), "length")
    assert summary(message) == (None, "", [])
    assert [(problem["kind"], problem["raw"]) for problem in message["problems"]] == [("truncated", CALL[:30])]


def test_tools_type_the_arguments():
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"properties": {"a": {"type": "string"}}}}}]
    text = write_turn(get_format("qwen3_coder"), calls=[("f", {"a": "1", "b": 2})])
    message = run(Recorder([ToolCallIncrementalParser("qwen3_coder", tools)]), encode(text))
    assert summary(message)[2] == [("f", {"a": "1", "b": 2})]


def test_a_call_can_stop_the_generation_each_time():
    streamer = Recorder([ToolCallIncrementalParser("hermes", stop_on_call=True)])
    for _ in range(2):
        statuses = [streamer.feed(id) for id in encode(CALL)]
        assert (any(statuses[:-1]), statuses[-1]) == (False, StreamingStatus.TOOL_CALL_STOP)
        streamer.end()
        assert summary(streamer.get_parsed_message())[2] == [WEATHER]


def test_write_can_stop_the_generation():
    class Impatient(TextParserStreamer):
        def write(self, message):
            return bool(message["content"])

    streamer = Impatient(vocabulary_of(SMOLLM), ["think"])
    assert [streamer.feed(text) for text in ("<think>a", "</think>b")] == [
        StreamingStatus.RUNNING,
        StreamingStatus.STOP,
    ]


def test_the_prompt_may_open_the_reasoning_for_one_generation():
    streamer = Recorder(["think"])
    streamer.begin(encode("<|im_start|>assistant\n<think>\n"))
    assert summary(run(streamer, encode("a</think>b"))) == ("a", "b", [])
    assert summary(run(streamer, encode("c"))) == ("", "c", [])


def test_without_expect_open_tag_the_prompt_does_not_matter():
    streamer = Recorder([DeepSeekR1ReasoningIncrementalParser()])
    streamer.begin(encode("<|im_start|>assistant\n"))
    assert run(streamer, encode("a</think>b"))["reasoning_content"] == "a"


class Tally(IncrementalParser):
    """Hides digits, and notes what it saw."""

    def __init__(self):
        self.count = 0

    def parse(self, delta_message, delta_text, delta_tokens=None):
        self.count += 1
        delta_message |= {"seen": {"ids": delta_tokens}, "count": self.count}
        return "".join(character for character in delta_text if not character.isdigit())

    def reset(self):
        self.count = 0


def test_a_parser_of_the_user_in_the_chain_and_nothing_carried_over():
    streamer, ids = Recorder([Tally(), "think"]), encode("<th1ink>a</think>b2<|im_end|>")
    expected = {"content": "b", "reasoning_content": "a", "seen": {"ids": ids}, "count": len(ids)}
    assert run(streamer, ids) == run(streamer, ids) == expected
    streamer.end()
    assert streamer.get_parsed_message() == expected
    streamer.feed(encode("<think>unfinished 🎉")[:-1])
    streamer.reset()
    assert streamer.get_parsed_message() == {"content": ""}
    assert run(streamer, ids) == expected


def test_mistakes_are_named():
    class Forgetful(IncrementalParser):
        def parse(self, delta_message, delta_text, delta_tokens=None):
            pass

    with pytest.raises(FormatError, match="no parser called 'hermez'"):
        Recorder(["think", "hermez"])
    with pytest.raises(InputError, match="an instance of"):
        Recorder([ReasoningIncrementalParser])
    with pytest.raises(InputError, match="Forgetful must return the text"):
        Recorder([Forgetful()]).feed("a")
    with pytest.raises(InputError, match=r"Pass ids or text to feed"):
        TextParserStreamer(vocabulary_of(SMOLLM)).write([1])


def check_both_ways(source, format, ids, expected):
    assert summary(run(Recorder([ToolCallIncrementalParser(format)], vocabulary_of(source)), ids)) == expected
    message = load(vocabulary_of(source), format).parse(ids)
    calls = [(call.name, json.loads(call.arguments)) for call in message.tool_calls]
    assert (message.reasoning, message.content, calls, message.problems) == (expected[0] or "", *expected[1:], [])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mistral_instruct_tokenizer_240323.model.v3", "tekken_240911.json"])
def test_calls_as_mistral_encodes_them(name):
    tokenizer = need("mistral_common.tokens.tokenizers.mistral").MistralTokenizer.from_file(mistral_file(name))
    message_class = need("mistral_common.protocol.instruct.messages").AssistantMessage
    calls = [WEATHER, ("time", {"zone": "[TOOL_CALLS]"})]
    entries = [
        {"id": f"abcdefgh{i}", "function": {"name": n, "arguments": json.dumps(a)}} for i, (n, a) in enumerate(calls)
    ]
    ids = tokenizer.instruct_tokenizer.encode_assistant_message(message_class(tool_calls=entries), False)
    vocabulary = vocabulary_of(mistral_file(name))
    assert ids[0] == vocabulary.added_tokens["[TOOL_CALLS]"] and ids[0] in vocabulary.special_ids
    check_both_ways(mistral_file(name), get_format("mistral"), ids, (None, "", calls))


@pytest.mark.slow
def test_calls_on_the_gemma_4_vocabulary():
    vocabulary = vocabulary_of(gguf_vocabulary("gemma-4"))
    ids_of = {vocabulary.token_bytes(id): id for id in range(len(vocabulary))}
    text = (
        "<|channel>thought\nHm 🤔<channel|>Let me look."
        '<|tool_call>call:weather{city:<|"|>東京 🗼<|"|>}<tool_call|><|tool_response>'
    ).encode()
    ids = []
    for part in re.split(rb"(<.*?>)", text):  # markers apart, and then the longest match first
        while part:
            token = next(part[:size] for size in range(20, 0, -1) if part[:size] in ids_of)
            ids.append(ids_of[token])
            part = part.removeprefix(token)
    assert {vocabulary.added_tokens[marker] for marker in ("<|channel>", "<|tool_call>", '<|"|>')} <= set(ids)
    check_both_ways(
        gguf_vocabulary("gemma-4"), get_format("gemma4", "gemma4"), ids, ("Hm 🤔", "Let me look.", [WEATHER])
    )
