"""A real server whose engine says what it is told to, in the model's own format."""

from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

from tests.support.needs import need
from tests.support.serving import serving
from unspool.formats.writing import write_turn
from unspool.model import renderer_of
from unspool.openai import BackendError, BackendOutput

ANY_NAME = ["local", "*"]


class Turn(NamedTuple):
    """`breaks_off` is the finish reason of a turn that ends in the middle of its call."""

    content: str = ""
    calls: tuple = ()
    reasoning: str = ""
    breaks_off: str | None = None


class ScriptedEngine:
    """`script` gives the `Turn` for a prompt's text. A turn that its grammar would rule out is a failure."""

    dialect = "lark"

    def __init__(self, model):
        self.model = model
        self.play(None)
        turn = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hi"}]
        self.shows_reasoning = model.render(turn) != model.render([turn[0], {**turn[1], "reasoning": "Hm."}])

    def play(self, script, context=2**18):
        self._script, self._context, self.prompts, self.grammars = script, context, [], []
        self.generations = []

    async def generate(self, prompt, sampling, index):
        decoder = self.model.vocabulary.decoder((), False)
        self.prompts.append("".join(map(decoder.step, prompt)) + decoder.finish())
        self.grammars.append(sampling.constraint)
        turn = self._script(self.prompts[-1])
        ids = self._ids(turn, prompt)
        self.generations.append((prompt, ids, [-0.5] * len(ids)))
        if sampling.constraint:
            matcher = need("llguidance").LLMatcher(_tokenizer(self.model), sampling.constraint, log_level=0)
            if not (matcher.consume_tokens(ids) and (turn.breaks_off or matcher.is_accepting())):
                raise BackendError(f"The grammar rules out {turn}: {matcher.get_error()[:300]}", 400)
        for token in ids:
            yield BackendOutput(index, [token], None if sampling.logprobs is None else [-0.5])
        yield BackendOutput(index, finish_reason=turn.breaks_off or "stop")

    def _ids(self, turn, prompt):
        text = write_turn(self.model.format, turn.reasoning, turn.content, turn.calls)
        if self.model.stream(prompt=prompt).phase == "reasoning":
            text = write_turn(self.model.format, turn.reasoning or "Hm.", turn.content, turn.calls)
            text = text[text.index(turn.reasoning or "Hm.") :]
        return renderer_of(self.model).ids(text[:-100] if turn.breaks_off else text)

    async def context_length(self):
        return self._context

    async def check_health(self):
        pass

    async def aclose(self):
        pass


@cache
def _tokenizer(model):
    path = model.vocabulary.checkpoint.tokenizer_file
    return need("llguidance").LLTokenizer(path.read_text("utf-8"), eos_token=model.stop_ids[0], slices=[])


@contextmanager
def scripted_server(model, **options):
    """The server's URL, and its engine."""
    engine = ScriptedEngine(model)
    with serving(need("unspool.server").create_app(model, engine, name=ANY_NAME, api_key="dummy", **options)) as url:
        yield url, engine
