"""SmolLM2 really generating under OpenVINO GenAI."""

import pytest

from tests.support.gguf_models import smollm_gguf
from tests.support.manual import python_in
from tests.support.vocabularies import openvino_genai
from unspool.formats import get_format
from unspool.model import load
from unspool.streamers import (
    EventStreamer,
    TextParserStreamer,
    TextStreamer,
    ToolCallIncrementalParser,
    for_openvino,
    generate_in_thread,
)

pytestmark = pytest.mark.slow

CALL = '<tool_call>{"name": "f", "arguments": {"a": "🗼"}}</tool_call>'


@pytest.fixture(scope="module")
def pipeline():
    return openvino_genai().LLMPipeline(smollm_gguf(), "CPU")


@pytest.fixture(scope="module")
def model():
    return load(smollm_gguf(), get_format("hermes", "think"))


def forcing(text):
    grammar = 'root ::= "{}"'.format(text.replace('"', '\\"'))
    return {"structured_output_config": openvino_genai().StructuredOutputConfig(grammar=grammar), "max_new_tokens": 150}


def test_text_twice_through_one_adapter(pipeline):
    pieces = []
    adapter = for_openvino(TextStreamer(pipeline.get_tokenizer(), pieces.append))
    texts = [pipeline.generate(question, streamer=adapter, max_new_tokens=8) for question in ("Say hi.", "Count.")]
    assert len(pieces) > 6
    assert "".join(pieces) == "".join(map(str, texts))


def test_text_with_its_tokens(pipeline, model):
    chunks = []
    inputs = pipeline.get_tokenizer().encode("<|im_start|>user\nGo.<|im_end|>\n<|im_start|>assistant\n")
    adapter = for_openvino(TextStreamer(model, lambda text, tokens: chunks.append((text, tokens))), inputs)
    result = pipeline.generate(inputs, streamer=adapter, **forcing("Hi🎉"))
    assert [id for _, tokens in chunks for id in tokens] == result.tokens[0]
    assert [(text, len(tokens) > 1) for text, tokens in chunks[-2:]] == [("🎉", True), ("", False)]


def test_a_stop_really_stops(pipeline, model):
    pieces = []
    streamer = TextStreamer(model, lambda text: pieces.append(text) or len(pieces) == 3)
    result = pipeline.generate(["Tell a long story."], streamer=for_openvino(streamer), max_new_tokens=200)
    assert len(pieces) == 3
    # The pipeline streams from a second thread, and so runs a little ahead.
    assert result.perf_metrics.get_num_generated_tokens() < 20


def test_reasoning_and_a_call_that_stops(pipeline, model):
    streamer = TextParserStreamer(model, ["think", ToolCallIncrementalParser("hermes", stop_on_call=True)])
    turn = f"<think>Hm 🤔</think>{CALL}{' and on' * 20}"
    result = pipeline.generate(["Go."], streamer=for_openvino(streamer), **forcing(turn))
    message = streamer.get_parsed_message()
    assert (message["reasoning_content"], message["content"]) == ("Hm 🤔", "")
    assert [(call["name"], call["arguments"]) for call in message["tool_calls"]] == [("f", {"a": "🗼"})]
    assert result.finish_reasons == [openvino_genai().GenerationFinishReason.TOOL_CALL]


@pytest.mark.parametrize(("limit", "reason"), [(3, "length"), (40, "stop")])
def test_events(pipeline, model, limit, reason):
    events = EventStreamer(model)
    result = generate_in_thread(
        lambda: pipeline.generate("Say hi.", streamer=for_openvino(events), max_new_tokens=limit), events
    )
    assert "".join(event.text for event in events) == str(result.result())
    assert events.message.finish_reason == reason


def test_an_error_in_a_callback_comes_out_of_generate(pipeline, model):
    with pytest.raises(ZeroDivisionError):
        pipeline.generate("Say hi.", streamer=for_openvino(TextStreamer(model, lambda text: 1 / 0)), max_new_tokens=9)


def test_a_refused_batch_reaches_the_consumer(pipeline, model):
    events = EventStreamer(model)
    generate_in_thread(lambda: pipeline.generate(["A", "B"], streamer=for_openvino(events), max_new_tokens=2), events)
    with pytest.raises(RuntimeError, match="batch size"):
        list(events)


def test_the_examples_in_the_docs(pipeline, monkeypatch, capsys):
    code = python_in("docs/integrations/openvino.md")
    monkeypatch.setattr(openvino_genai(), "LLMPipeline", lambda path, device: pipeline)  # compiling takes long
    names = {}
    exec(code.replace('"model.gguf"', repr(str(smollm_gguf()))), names)
    assert "Paris" in names["printer"].get_parsed_message()["content"]
    assert capsys.readouterr().out.count("Paris") >= 2
