"""SmolLM2 really generating under transformers."""

import asyncio

import pytest

from tests.support.manual import python_in
from tests.support.needs import need
from tests.support.vocabularies import SMOLLM, vocabulary_of
from unspool.errors import InputError, UnspoolWarning
from unspool.formats import get_format
from unspool.model import load
from unspool.streamers import (
    EventStreamer,
    TextParserStreamer,
    TextStreamer,
    ToolCallIncrementalParser,
    for_transformers,
    generate_in_thread,
)

pytestmark = pytest.mark.slow

CALL = '<tool_call>\n{"name": "f", "arguments": {"a": "🗼"}}\n</tool_call>'
END = 2


class Engine:
    def __init__(self):
        transformers = need("transformers")
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM, padding_side="left")
        self.model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype="float32")

    def generate(self, *questions, prefill="", forced=(), max_new_tokens=60, **arguments):
        """The new ids of each row. With `forced`, a text for each row, the model can only write that."""
        prompts = [f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n{prefill}" for text in questions]
        inputs = self.tokenizer(prompts, padding=True, return_tensors="pt")
        length = inputs.input_ids.shape[1]
        if forced:
            scripts = [self.tokenizer.encode(text) + [END] * max_new_tokens for text in forced]
            arguments["prefix_allowed_tokens_fn"] = lambda row, ids: [scripts[row][len(ids) - length]]
        output = self.model.generate(**inputs, do_sample=False, max_new_tokens=max_new_tokens, **arguments)
        return output[:, length:].tolist()


@pytest.fixture(scope="module")
def engine():
    torch = need("torch")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # on a busy machine, several are many times slower
    yield Engine()
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def model():
    return load(vocabulary_of(SMOLLM), get_format("hermes", "think"))


class Collector(TextStreamer):
    def __init__(self, tokenizer, stop_after=None):
        super().__init__(tokenizer, self.collect)
        self.text, self.ids, self.stop_after = "", [], stop_after

    def collect(self, text, tokens):
        self.text += text
        self.ids += tokens
        return len(self.ids) == self.stop_after


def test_text_without_the_prompt(engine):
    pieces = []
    (ids,) = engine.generate("Say hi.", **for_transformers(TextStreamer(engine.tokenizer, pieces.append)))
    assert len(pieces) > 3
    assert "".join(pieces) == engine.tokenizer.decode(ids, skip_special_tokens=True)


def test_a_batch_in_which_each_row_ends_in_its_own_way(engine, model):
    ended, stopped, cut = Collector(model), Collector(model, stop_after=2), Collector(model)
    texts = ["Hi 🎉", "one two three", "a b c d e f g h i"]
    rows = engine.generate("A", "B b b", "C", forced=texts, max_new_tokens=8, **for_transformers(ended, stopped, cut))
    assert [streamer.text for streamer in (ended, stopped, cut)] == ["Hi 🎉", "one two", "a b c d e f g h"]
    assert [ended.ids, stopped.ids, cut.ids] == [rows[0][:5], rows[1][:2], rows[2]]
    assert (ended.ids[-1], rows[1][3:]) == (END, [END] * 5)


def test_a_stop_really_stops(engine, model):
    streamer = Collector(model, stop_after=3)
    (ids,) = engine.generate("Tell a story.", **for_transformers(streamer))
    assert streamer.ids == ids[:3]
    assert len(ids) <= 4  # generate asks whether to stop before it streams a token, and so hears of it one late


def test_several_tokens_a_step(engine, model):
    streamer, question = Collector(model), "Repeat this: The quick brown fox jumps over the lazy dog."
    rows = engine.generate(question, max_new_tokens=14, prompt_lookup_num_tokens=4, **for_transformers(streamer))
    assert rows == [streamer.ids]


def test_reasoning_opened_by_the_prompt_and_a_call_that_stops(engine, model):
    streamer = TextParserStreamer(model, ["think", ToolCallIncrementalParser("hermes", stop_on_call=True)])
    turn = f"Hm 🤔</think>{CALL}"
    (ids,) = engine.generate("Go.", prefill="<think>\n", forced=[turn + " and on"], **for_transformers(streamer))
    message = streamer.get_parsed_message()
    assert (message["reasoning_content"], message["content"]) == ("Hm 🤔", "")
    assert [(call["name"], call["arguments"]) for call in message["tool_calls"]] == [("f", {"a": "🗼"})]
    assert engine.tokenizer.decode(ids) in (turn, turn + " and")


def test_events_of_a_batch_in_two_tasks(engine, model):
    streamers = [EventStreamer(model), EventStreamer(model)]
    arguments = {"forced": ["Hi", CALL], "max_new_tokens": 8} | for_transformers(*streamers)

    async def collect(streamer):
        return "".join([event.text async for event in streamer]), streamer.message.finish_reason

    async def main():
        generate_in_thread(lambda: engine.generate("A", "B", **arguments), *streamers)
        return await asyncio.gather(*map(collect, streamers))

    assert asyncio.run(main()) == [("Hi", "stop"), ("", "length")]
    assert [problem.kind for problem in streamers[1].message.problems] == ["truncated"]


def test_mistakes_are_named(engine, model):
    streamer = Collector(model, stop_after=1)
    with pytest.raises(InputError, match="2 rows"):
        engine.generate("A", "B", **for_transformers(streamer))
    with pytest.raises(InputError, match="one row at a time"):
        for_transformers(streamer, streamer)
    with pytest.raises(InputError, match="wrap it in a TextStreamer"):
        for_transformers(print)
    with pytest.warns(UnspoolWarning, match="stopping_criteria"):
        engine.generate("Tell a story.", max_new_tokens=3, streamer=for_transformers(streamer)["streamer"])
    assert len(streamer.ids) == 1


def test_the_examples_in_the_docs(engine, capsys):
    names = {}
    exec(python_in("docs/integrations/transformers.md"), names)
    answer = names["events"].message.content
    assert "Paris" in answer
    assert capsys.readouterr().out.count(answer) == 2
