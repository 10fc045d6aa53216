"""Noticing an engine that runs another model. The real engines' answers are tested with each of them."""

import asyncio
import json
from contextlib import aclosing

import pytest

import unspool
from tests.support.chat_model import END_ID, decode, write_chat_model
from tests.support.needs import need
from tests.support.serving import serving
from unspool.openai import BackendError

engines = need("tests.support.scripted_engines")
adapters = need("unspool.engines")
responses = need("starlette.responses")

NO_KEY = object()


def spelling(ids):
    return "".join(f" {decode([token])}" for token in ids)


def with_another_end(ids):
    return "<|eot_id|>" if ids == [END_ID] else spelling(ids)


def without_specials(ids):
    return "" if ids == [END_ID] else spelling(ids)


@pytest.fixture(scope="module")
def check(chat_model):
    """From an engine's size, as a share of the model's, and its spelling of ids, to the error of its health check."""
    engine, told = engines.LlamaCpp(chat_model.vocabulary), {}

    async def detokenize(request):
        if told["spell"] is None:
            return responses.Response(status_code=404)
        text = told["spell"]((await request.json())["tokens"])
        if text is NO_KEY:
            return responses.JSONResponse({"error": "Invalid API Key"}, 401)
        if text is None:
            return responses.JSONResponse({"error": "No such id"}, 400)
        return responses.JSONResponse({"content": text})

    async def health(url, served):
        async with aclosing(adapters.open_engine("llamacpp", url, served=served)) as client:
            try:
                await client.check_health()
            except BackendError as error:
                assert error.status == 503 or "--engine-api-key" in str(error)
                return str(error)

    def check(share, spell, served=chat_model):
        told["spell"] = spell
        engine.models = [{"id": "m", "meta": {"n_vocab": int(len(chat_model.vocabulary) * share)}}]
        return asyncio.run(health(url, served))

    engine.app.add_route("/detokenize", detokenize, ["POST"])
    with serving(engine.app) as url:
        yield check


@pytest.mark.parametrize(("share", "spell"), [(1, spelling), (2, spelling), (1, without_specials), (1.03, None)])
def test_the_same_model_passes_however_it_is_padded(check, share, spell):
    assert check(share, spell) is None


@pytest.mark.parametrize(
    ("share", "spell"),
    [(1, lambda ids: spelling([token + 1 for token in ids])), (1, with_another_end), (0.5, spelling), (1.3, None)],
)
def test_another_model_is_named(check, share, spell):
    assert "runs another model than MODEL" in check(share, spell)


def test_another_model_is_named_though_it_refuses_the_ids_that_it_lacks(check, chat_model):
    def smaller(ids):
        return None if max(ids) > len(chat_model.vocabulary) * 0.8 else spelling([token + 1 for token in ids])

    assert "runs another model than MODEL" in check(0, smaller)


def test_a_wrong_key_fails_the_check_though_health_asks_for_none(check):
    assert "--engine-api-key" in check(1, lambda ids: NO_KEY)


def test_a_model_that_differs_only_in_a_later_end_token_is_named(check, tmp_path):
    (write_chat_model(tmp_path) / "generation_config.json").write_text(json.dumps({"eos_token_id": [0, END_ID]}))
    assert "runs another model than MODEL" in check(1, with_another_end, unspool.load(tmp_path))
