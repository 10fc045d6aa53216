import json
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import openai
import pytest

import unspool
from tests.support.chat_model import encode, write_chat_model
from tests.support.needs import need
from tests.support.serving import fetch, serving


@dataclass
class Server:
    """An unspool server, and the scripted engine behind it."""

    url: str
    engine: object
    client: openai.OpenAI

    def say(self, text):
        self.engine.script = encode(text)

    def chat(self, content="Hi", **fields):
        fields.setdefault("messages", [{"role": "user", "content": content}])
        return self.client.chat.completions.create(model="tiny", **fields)

    def post(self, route="chat/completions", **fields):
        """The status, and the body as JSON or, for a stream, as text."""
        if route == "chat/completions":
            fields.setdefault("messages", [{"role": "user", "content": "Hi"}])
        status, text = fetch(f"{self.url}/v1/{route}", fields)
        return status, json.loads(text) if text.startswith("{") else text


@pytest.fixture(scope="session")
def chat_folder(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("chat-model"))


@pytest.fixture(scope="session")
def chat_model(chat_folder):
    return unspool.load(chat_folder, unspool.get_format(calls="hermes", reasoning="think"))


@pytest.fixture(scope="session")
def scripted(chat_model):
    """From a kind of scripted engine to the one such engine and its URL."""
    for module in ("httptools", "msgspec", "prometheus_client"):
        need(module)
    engines = need("tests.support.scripted_engines")
    started = {}
    with ExitStack() as stack:

        def get(kind="Vllm"):
            if kind not in started:
                engine = engines.LlamaCpp(chat_model.vocabulary) if kind == "LlamaCpp" else getattr(engines, kind)()
                started[kind] = engine, stack.enter_context(serving(engine.app))
            started[kind][0].reset()
            return started[kind]

        yield get


@pytest.fixture(scope="session")
def start(scripted, chat_model):
    """Starts a server with options of its own. Unless it `lends` its connections, it is any ASGI server."""

    @contextmanager
    def start(kind="Vllm", *, model=chat_model, url=None, timeout=30, engine_key=None, lends=True, **options):
        from unspool.server import create_app, open_engine
        from unspool.server.connection import DirectWriteProtocol

        engine, engine_url = scripted(kind)
        adapter = open_engine(engine.name, url or engine_url, timeout=timeout, api_key=engine_key)
        protocol = DirectWriteProtocol if lends else "h11"
        with (
            serving(create_app(model, adapter, name="tiny", **options), http=protocol) as address,
            openai.OpenAI(base_url=f"{address}/v1", api_key=options.get("api_key", "-"), max_retries=0) as client,
        ):
            yield Server(address, engine, client)

    return start


@pytest.fixture(scope="session")
def shared(start):
    """From a kind of engine to the server, with default options, that most tests share."""
    servers = {}
    with ExitStack() as stack:

        def get(kind, constrain="auto"):
            if (kind, constrain) not in servers:
                servers[kind, constrain] = stack.enter_context(start(kind, constrain=constrain))
            servers[kind, constrain].engine.reset()
            return servers[kind, constrain]

        yield get


@pytest.fixture
def server(shared):
    return shared("Vllm")


@pytest.fixture
def steered(shared):
    """One that sends no grammar, and so leads the model by its prompt."""
    return shared("Vllm", "none")


@pytest.fixture(params=["Vllm", "Sglang", "IncrementalSglang", "LlamaCpp"])
def each_server(shared, request):
    return shared(request.param)
