"""`--tool-call-parser unspool` inside the real SGLang server, over a script in place of the model."""

import pytest

from tests.engines.vllm_sglang.plugged import Client, Reply, call, ids, install

ROUTES = [f"{protocol}{mode}" for protocol in ("chat", "responses", "messages") for mode in ("", "-stream")]
OSLO = ("weather", {"city": "Oslo", "days": 3})

every_route = pytest.mark.parametrize("route", ROUTES)


@pytest.fixture(scope="module")
def client(launcher, tmp_path_factory):
    site = install(tmp_path_factory.mktemp("site"))
    flags = ["--tool-call-parser", "unspool", "--reasoning-parser", "qwen3", "--chat-template", site / "template.jinja"]
    with launcher.start("sglang", *flags, site=site) as engine:
        yield Client(engine)


@every_route
def test_content_and_calls_after_sglangs_own_reasoning_parser(client, route):
    reply = client.ask(route, f"<think>Hm.</think>Let me see.\n{call()}\n{call('東京 🙂', 12)}")
    assert reply == Reply("Hm.", "Let me see.", [OSLO, ("weather", {"city": "東京 🙂", "days": 12})], "calls")


@every_route
def test_an_answer_is_left_alone(client, route):
    assert client.ask(route, "<think>Hm.</think>If a < b, then [1] is <").content == "If a < b, then [1] is <"


@every_route
@pytest.mark.parametrize("cause", ["limit", "end token"])
def test_a_call_that_broke_off_never_goes_out(client, route, cause):
    start = f"<think>Hm.</think>Well.\n<tool_call>\n<function=weather>\n<parameter=city>\n{'Llanfair ' * 100}"
    reply = client.ask(route, start, limit=len(ids(start)) if cause == "limit" else 2000)
    assert reply == Reply("Hm.", "Well.", [], "cut" if cause == "limit" else "stop")


@every_route
@pytest.mark.parametrize("force", ["any", "forecast"])
def test_a_call_is_forced(client, route, force):
    reply = client.ask(
        route, f"<think>Hm.</think>No.{call(name='forecast')}", tools=("weather", "forecast"), force=force
    )
    assert (reply.content, reply.calls) == ("", [("forecast", OSLO[1])])


@pytest.mark.parametrize("route", ROUTES[:4])
def test_a_strict_call_keeps_to_its_schema(client, route):
    reply = client.ask(route, f"<think>Hm.</think>Well.\n{call(days='about 3')}", strict=True)
    assert (reply.content, reply.calls) == ("Well.", [OSLO])


def test_moved_hooks_stop_a_server_that_asks_for_us(launcher, tmp_path):
    change = "import sglang.srt.function_call.base_format_detector as module; del module.BaseFormatDetector.finish"
    with (
        pytest.raises(AssertionError, match=r"cannot plug into SGLang .*'finish'. It is tested with SGLang 1.0"),
        launcher.start("sglang", "--tool-call-parser", "unspool", site=install(tmp_path, change)),
    ):
        pass
