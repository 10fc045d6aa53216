"""Images from a client to an engine that only notes them, and says that each takes a hundred tokens."""

import base64
import io
import json
import struct
import tracemalloc
from contextlib import contextmanager
from functools import partial
from urllib.parse import quote

import pytest

from tests.support.images import (
    BLUE,
    PLACEHOLDER,
    RED,
    TEMPLATE,
    asking,
    chat_image,
    data_url,
    messages_image,
    png,
    responses_image,
    seeing_model,
    text,
)
from tests.support.needs import need
from tests.support.serving import fetch, metric, serving
from unspool.chat.engine_info import Vision
from unspool.errors import BackendError, RequestError
from unspool.openai import BackendOutput

servers = need("unspool.server")

NOISE = png(1)  # long enough to be kept out of the JSON
CALL = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "look", "arguments": "{}"}}]}


class Engine:
    sees_images = True
    dialect = "gbnf"

    def __init__(self, model):
        self.vocabulary = model.vocabulary
        self.requests = []
        self.replies = []
        self.errors = {}  # by an image's bytes

    async def generate(self, prompt, sampling, index):
        self.requests.append((prompt, sampling))
        for image in sampling.images:
            if image.data in self.errors:
                raise self.errors[image.data]
        length = len(prompt) + 100 * len(sampling.images) if sampling.images else None
        ids = self.replies.pop(0) if self.replies else []
        yield BackendOutput(index, ids, finish_reason="stop", prompt_tokens=length)

    async def context_length(self):
        return 2**16

    async def check_health(self):
        pass

    async def aclose(self):
        pass

    @property
    def prompt(self):
        return self.vocabulary.decode(self.requests[-1][0], False)

    @property
    def images(self):
        return [image.data for image in self.requests[-1][1].images]

    @property
    def length(self):
        return len(self.requests[-1][0]) + 100 * len(self.images)

    def post(self, route, body):
        status, answer = fetch(f"{self.url}/v1/{route}", body)
        return status, json.loads(answer) if answer.startswith("{") else answer

    def chat(self, messages, **fields):
        return self.post("chat/completions", {"messages": messages, **fields})


@contextmanager
def start(template=TEMPLATE, sees=True, **limits):
    model = seeing_model(template)
    engine = Engine(model)
    engine.sees_images = sees
    with serving(servers.create_app(model, engine, name="m", limits=servers.Limits(**limits))) as engine.url:
        yield engine


@pytest.fixture(scope="module")
def engine():
    with start(body_bytes=50_000, images=60, image_bytes=2**20, images_bytes=2**25) as engine:
        yield engine


def with_result(*parts):
    return [*asking("Look."), CALL, {"role": "tool", "tool_call_id": "a", "content": list(parts)}]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("route", "field", "image", "count"),
    [
        ("chat/completions", "messages", chat_image, "prompt_tokens"),
        ("responses", "input", responses_image, "input_tokens"),
        ("messages", "messages", messages_image, "input_tokens"),
    ],
)
def test_each_protocol(engine, route, field, image, count, stream):
    body = {field: asking("One ", image(png(RED)), " two", image(NOISE)), "stream": stream}
    body |= {"messages": {"max_tokens": 9}, "chat/completions": {"stream_options": {"include_usage": True}}}.get(
        route, {}
    )
    before = metric(engine.url, "prompt_tokens_total")
    status, answer = fetch(f"{engine.url}/v1/{route}", body)
    assert status == 200
    assert f"user\nOne{PLACEHOLDER}two{PLACEHOLDER}<|im_end|>" in engine.prompt
    assert engine.images == [png(RED), NOISE]
    prompt, sampling = engine.requests[-1]
    for each in sampling.images:
        assert engine.vocabulary.decode(prompt[each.offset :][: len(each.placeholder)], False) == PLACEHOLDER
    assert f'"{count}":{engine.length},' in answer
    assert metric(engine.url, "prompt_tokens_total") == before + engine.length


def test_an_image_in_a_document(engine):
    source = {"type": "content", "content": [text("Page 1"), messages_image(NOISE)]}
    messages = asking({"type": "document", "title": "Report", "source": source})
    assert engine.post("messages", {"messages": messages, "max_tokens": 1})[0] == 200
    assert f"Report\nPage 1{PLACEHOLDER}" in engine.prompt
    assert engine.images == [NOISE]


def test_counting_asks_the_engine(engine):
    _, answer = engine.post("messages/count_tokens", {"messages": asking(messages_image(NOISE))})
    assert answer == {"input_tokens": engine.length}
    answer = json.loads(fetch(f"{engine.url}/tokenize", {"messages": asking(chat_image(NOISE))})[1])
    assert (answer["count"], answer["tokens"]) == (engine.length, engine.requests[-1][0])


def test_an_image_that_the_template_would_drop_moves_to_a_users_message(engine):
    system = {"role": "system", "content": [text("The logo:"), chat_image(png(BLUE))]}
    assert engine.chat([system, *with_result(text("Done."), chat_image(NOISE))])[0] == 200
    moved = f"\n[The image is in the next message.]<|im_end|>\n<|im_start|>user\n{PLACEHOLDER}<|im_end|>"
    assert f"The logo:{moved}" in engine.prompt
    assert f"Done.{moved}" in engine.prompt
    assert engine.images == [png(BLUE), NOISE]


def test_an_image_stays_in_a_result_that_shows_it():
    with start(TEMPLATE.replace("message.role == 'user'", "true")) as engine:
        output = {"type": "function_call_output", "call_id": "a", "output": [responses_image(NOISE)]}
        call = {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"}
        assert engine.post("responses", {"input": [*asking("Look."), call, output]})[0] == 200
        assert f"tool\n{PLACEHOLDER}<|im_end|>" in engine.prompt
        assert engine.images == [NOISE]


def test_a_template_that_drops_an_image_is_an_error():
    with start(TEMPLATE.replace("message.role == 'user'", "message is sameas messages[-1]")) as engine:
        status, answer = engine.chat([*asking(chat_image(NOISE)), {"role": "assistant", "content": "A"}, *asking("B")])
        assert (status, engine.requests) == (400, [])
        assert "0 placeholders for 1 images" in answer["error"]["message"]


def test_no_text_becomes_a_placeholder(engine):
    messages = [{"role": role, "content": PLACEHOLDER} for role in ("system", "user", "assistant")]
    assert engine.chat([*messages, *asking(PLACEHOLDER, chat_image(NOISE))])[0] == 200
    assert engine.prompt.count(PLACEHOLDER) == 5
    assert engine.requests[-1][0].count(engine.vocabulary.added_tokens["<|image_pad|>"]) == 1


def test_what_only_looks_like_an_image_is_text(engine):
    lookalike = {"url": data_url(NOISE), "data": "A" * 2000}
    call = {"type": "tool_use", "id": "a", "name": "look", "input": lookalike}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [messages_image(NOISE)]}
    messages = [*asking(json.dumps(lookalike)), {"role": "assistant", "content": [call]}, *asking(result)]
    assert engine.post("messages", {"messages": messages, "max_tokens": 1})[0] == 200
    assert (engine.prompt.count(lookalike["url"]), engine.prompt.count(lookalike["data"])) == (2, 2)
    assert engine.images == [NOISE]
    lookalike["data"] *= 30
    assert engine.post("messages", {"messages": messages, "max_tokens": 1})[0] == 413


@pytest.mark.parametrize(
    "spell",
    [
        base64.encodebytes,
        base64.urlsafe_b64encode,
        lambda data: base64.b64encode(data).rstrip(b"="),
        lambda data: base64.b64encode(data) + b"====",
        lambda data: quote(base64.encodebytes(data), safe="").encode(),
    ],
    ids=["lines", "url-safe", "unpadded", "overpadded", "percent"],
)
def test_base64_as_tools_write_it(engine, spell):
    for data in (NOISE, NOISE + b"\0", NOISE + b"\0\0", png(RED)):
        body = json.dumps({"messages": asking(chat_image(f"data:image/jpg;base64,{spell(data).decode()}"))})
        assert engine.post("chat/completions", body.replace("/", "\\/").encode())[0] == 200
        assert engine.requests[-1][1].images[0].url == data_url(data)


@pytest.mark.parametrize("escapes", [{"+": r"\u002B", "/": r"\/"}, {"+": "%2b", "=": "%3D"}])
def test_escapes_all_through_a_long_image(engine, escapes):
    """Its base64 is nearly all plus signs."""
    image = png(RED).ljust(999) + base64.b64decode("+" * 2**17 + "/w==")
    url = "data:;base64," + base64.b64encode(image).decode().translate(str.maketrans(escapes))
    body = json.dumps({"messages": asking(chat_image("URL"))}).replace("URL", url)
    assert engine.post("chat/completions", body.encode())[0] == 200
    assert engine.images == [image]


@pytest.mark.parametrize("start", ["DATA:image/PNG;BASE64,", "data:;base64,", "data:image/png; name=a.png; base64, "])
def test_data_urls_as_browsers_take_them(engine, start):
    large = png(2, 128)  # over the limit on text
    assert engine.chat(asking(chat_image(start + base64.b64encode(large).decode())))[0] == 200
    assert engine.images == [large]


@pytest.mark.parametrize("part", [{"url": data_url(NOISE)}, {"source": {"type": "file", "file_id": "a"}}])
def test_an_image_in_a_form_that_is_not_taken_is_not_blamed_on_the_model(engine, part):
    status, answer = engine.post("messages", {"messages": asking({"type": "image", **part}), "max_tokens": 1})
    assert status == 400
    assert "no data URL or source of base64" in answer["error"]["message"]


@pytest.mark.parametrize(
    ("kind", "options"),
    [("png", {}), ("jpeg", {}), ("jpeg", {"progressive": True}), ("gif", {})]
    + [("webp", options) for options in ({}, {"lossless": True}, {"exif": b"Exif\0\0II*\0"})],
)
def test_sizes_as_pillow_writes_them(kind, options):
    def file(width, height):
        need("PIL.Image").new("RGB", (width, height), "red").save(saved := io.BytesIO(), kind, **options)
        return saved.getvalue()

    with start(image_pixels=300 * 20) as engine:
        assert engine.chat(asking(chat_image(file(300, 20))))[0] == 200
        assert engine.requests[-1][1].images[0].media_type == f"image/{kind}"
        assert "300 by 21 pixels" in engine.chat(asking(chat_image(file(300, 21))))[1]["error"]["message"]
        assert "cut short" in engine.chat(asking(chat_image(file(300, 20)[:-9])))[1]["error"]["message"]


@pytest.mark.parametrize(
    ("image", "reason"),
    [
        ("http://example.invalid/a.png", "nothing is ever fetched"),
        ("file:///pictures/a.png", "nothing is ever fetched"),
        ("data:image/png;base64,/pictures/a.png", "base64 is not valid"),
        (data_url(NOISE) + '","', "base64 is not valid"),
        (b"<svg/>", "not a PNG, JPEG, GIF or WebP"),
        (b"", "not a PNG, JPEG, GIF or WebP"),
        (NOISE[:999] + b"?" + NOISE[1000:], "damaged"),
        (png(RED, claims=60_000), "60000 by 60000 pixels"),
        (NOISE + bytes(2**20), "over the limit of 1048576 bytes"),
    ],
    ids=range(9),
)
def test_an_unusable_image_is_refused_if_new_and_else_a_line_of_text(engine, image, reason):
    status, answer = engine.chat(asking("Hi", chat_image(image)))
    assert (status, answer["error"]["param"]) == (400, "messages[0].content[1]")
    assert reason in answer["error"]["message"]
    assert engine.chat(with_result(chat_image(image), chat_image(png(BLUE))))[0] == 200
    assert reason in engine.prompt
    assert engine.images == [png(BLUE)]


@pytest.mark.parametrize(
    ("route", "fields", "error"),
    [
        ("messages", {"max_tokens": 9}, RequestError("It is too narrow.")),
        ("messages", {"max_tokens": 9, "stream": True}, BackendError("It broke the decoder.")),
        ("messages/count_tokens", {}, RequestError("It is too narrow.")),
    ],
)
def test_an_image_that_only_the_engine_finds_fault_with_does_not_end_the_conversation(route, fields, error):
    good, bad = [png(BLUE), NOISE, png(RED)], [png(2), png(3, 4)]
    earlier = asking(*map(messages_image, [good[0], bad[0], good[1], good[2], bad[1]]))
    body = {"messages": [*earlier, {"role": "assistant", "content": "Yes?"}, *asking("Well?")], **fields}
    with start() as engine:
        engine.errors = dict.fromkeys([*bad, png(4)], error)
        assert engine.post(route, body)[0] == 200
        assert (engine.images, engine.prompt.count("left out, since the engine cannot read it")) == (good, 2)
        engine.requests.clear()
        assert (engine.post(route, body)[0], len(engine.requests)) == (200, 1)

        status, answer = engine.chat(asking(chat_image(NOISE), chat_image(png(4))))
        assert (status, answer["error"]["param"]) == (400, "messages[0].content[1]")


@pytest.mark.parametrize("error", [RequestError("No.", "seed"), RequestError("No.", code="context_length_exceeded")])
def test_a_refusal_for_another_cause_sends_no_image_again(engine, monkeypatch, error):
    monkeypatch.setitem(engine.errors, NOISE, error)
    engine.requests.clear()
    assert (engine.chat(with_result(chat_image(NOISE)))[0], len(engine.requests)) == (400, 1)


def test_no_image_is_left_out_for_an_engines_own_failure(monkeypatch):
    async def fail(prompt, sampling, index):
        raise BackendError("It is out of memory.")
        yield

    with start() as engine:
        with monkeypatch.context() as patch:
            patch.setattr(engine, "generate", fail)
            assert engine.chat(with_result(chat_image(NOISE)))[0] == 502
        assert engine.chat(with_result(chat_image(NOISE)))[0] == 200
        assert engine.images == [NOISE]


def test_an_engine_that_fails_its_trial_as_it_fails_everything_is_not_taken_for_blind(monkeypatch):
    monkeypatch.setattr("unspool.engines.adapter.Vision", partial(Vision, is_certain=False))
    with start() as engine:
        generate, failures = engine.generate, [BackendError("It is restarting.")] * 3

        def fail_at_first(*arguments):
            if failures:
                raise failures.pop()
            return generate(*arguments)

        engine.generate = fail_at_first
        assert [engine.chat(with_result(chat_image(NOISE)))[0] for _ in range(2)] == [502, 200]
        assert engine.images == [NOISE]


def test_too_many_images(engine):
    status, answer = engine.chat(asking(*[chat_image(png(RED))] * 61))
    assert (status, answer["error"]["param"]) == (400, "messages[0].content[60]")


@pytest.mark.parametrize("options", [{"sees": False}, {"template": TEMPLATE.replace(PLACEHOLDER, "")}])
def test_a_model_that_cannot_see(options):
    with start(body_bytes=5000, **options) as engine:
        status, answer = engine.chat(asking(chat_image(NOISE)))
        assert (status, answer["error"]["param"]) == (400, "messages[0].content[0]")
        assert engine.chat(with_result(chat_image(NOISE)))[0] == 200
        assert "image is left out" in engine.prompt
        assert engine.images == []


def test_a_grammar_and_a_budget_beside_an_image(engine):
    tokens = engine.vocabulary.added_tokens
    engine.requests.clear()
    engine.replies = [[tokens["<think>"], *[70] * 9], [71]]
    tool = {"type": "function", "function": {"name": "look", "strict": True, "parameters": {"type": "object"}}}
    status, answer = engine.chat(asking(chat_image(NOISE)), tools=[tool], thinking_token_budget=3)
    assert status == 200, answer
    (first, _), (second, sampling) = engine.requests
    assert tokens["</think>"] in second[len(first) :]
    assert sampling.constraint
    assert engine.images == [NOISE]
    assert answer["usage"]["prompt_tokens"] == len(first) + 100


def test_a_stored_chain_keeps_each_image_once():
    """The images are over the limit on a body, and the store has room for one copy of each."""
    images, previous = [png(seed, 128) for seed in range(4)], None
    with start(body_bytes=20_000, store_bytes=10 * len(data_url(images[0]))) as engine:
        for count, image in enumerate(images, 1):
            body = {"input": asking(responses_image(image), responses_image(image)), "previous_response_id": previous}
            previous = engine.post("responses", body)[1]["id"]
            assert engine.images[::2] == engine.images[1::2] == images[:count]
        assert engine.post("responses", {"input": "And?", "previous_response_id": previous})[0] == 200
        assert engine.images[::2] == images


@pytest.mark.parametrize(("spell", "copies"), [(base64.b64encode, 1), (base64.encodebytes, 2)])
def test_fifty_screenshots_are_copied_only_to_mend_their_base64(engine, spell, copies):
    urls = [f"data:image/png;base64,{spell(png(seed, 200)).decode()}" for seed in range(50)]
    body = json.dumps({"messages": asking(*map(chat_image, urls))}).encode()
    tracemalloc.start()
    try:
        assert engine.post("chat/completions", body)[0] == 200
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(engine.images) == 50
    assert peak < (copies + 0.8) * len(body)


def test_a_gifs_frame_counts_where_it_is_larger_than_its_header_says(engine):
    frame = b"," + struct.pack("<4HB", 0, 0, 60_000, 60_000, 0) + b"\2\2\x44\1\0"
    gif = b"GIF89a" + struct.pack("<HH3B", 1, 1, 0, 0, 0) + frame + b";"
    assert "60000 by 60000 pixels" in engine.chat(asking(chat_image(gif)))[1]["error"]["message"]
