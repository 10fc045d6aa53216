"""Web pages: which may call, and what lets them read the reply."""

import pytest

from tests.support.serving import exchange
from unspool import InputError
from unspool.server import create_app, open_engine

HI = {"messages": [{"role": "user", "content": "Hi"}]}
KEY = {"Authorization": "Bearer sesame"}
PREFLIGHT = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,x-stainless-os"}


@pytest.fixture(scope="module")
def guarded(start):
    allowed = ["https://Chat.Example.com:443/", "https://*.team.example, http://[fd00::5]:3000"]
    with start(api_key="sesame", allow_origins=allowed) as server:
        yield server


@pytest.mark.parametrize(
    "origin",
    [
        *("http://localhost:3000", "https://localhost", "http://app.localhost:5173", "tauri://localhost"),
        *("http://127.0.0.1:8000", "http://[::1]:8080"),
        *("https://chat.example.com", "https://a.team.example", "http://[fd00::5]:3000"),
    ],
)
def test_local_and_allowed_pages_get_cors(guarded, origin):
    url = f"{guarded.url}/v1/chat/completions"
    preflight = exchange(url, None, {"Origin": origin, **PREFLIGHT}, "OPTIONS")
    assert preflight.status == 204 and "POST" in preflight.headers["access-control-allow-methods"]
    assert preflight.headers["access-control-allow-headers"] == "authorization,x-stainless-os"
    stream = exchange(url, HI | {"stream": True}, {"Origin": origin, **KEY})
    refused = exchange(url, HI, {"Origin": origin})
    assert (stream.status, refused.status) == (200, 401) and stream.text.endswith("[DONE]\n\n")
    assert {each.headers["access-control-allow-origin"] for each in (preflight, stream, refused)} == {origin}


@pytest.mark.parametrize(
    "origin",
    [
        *("https://page.example", "null", "", "http://localhost.page.example", "http://127.0.0.1.page.example"),
        *("http://notlocalhost", "http://chat.example.com", "https://chat.example.com.page.example"),
        *("https://chat.example.com:8443", "https://a.team.example.org", "http://localhost:1@page.example"),
    ],
)
def test_other_pages_are_refused_on_every_route(guarded, origin):
    for path, body in ("/v1/chat/completions", HI), ("/tokenize", HI), ("/metrics", None):
        reply = exchange(guarded.url + path, body, {"Origin": origin, **KEY})
        assert reply.status == 403 and "--allow-origin" in reply.text
        assert "access-control-allow-origin" not in reply.headers


def test_a_page_whose_name_leads_to_this_machine_is_still_foreign(server):
    url = f"{server.url}/v1/chat/completions"
    assert exchange(url, HI, {"Origin": "http://page.example", "Host": "page.example"}).status == 403
    assert server.engine.prompts == []
    assert exchange(url, HI, {"Host": "unspool"}).status == 200  # as nginx sends it


def test_a_star_allows_any_page(start):
    with start(allow_origins="*") as server:
        assert exchange(f"{server.url}/v1/models", None, {"Origin": "null"}).status == 200


@pytest.mark.parametrize("origin", ["example.com", "https://example.com/chat"])
def test_what_is_no_origin_is_refused_at_start_up(chat_model, origin):
    with pytest.raises(InputError, match="a scheme and a host"):
        create_app(chat_model, open_engine("vllm", "http://127.0.0.1:1"), name="tiny", allow_origins=[origin])
