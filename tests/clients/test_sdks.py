"""Python's clients, with their defaults, finish a tool loop: on a scripted engine, and on real Granite."""

import asyncio
import json
from functools import partial

import pytest
from pydantic import BaseModel

import unspool
from tests.clients.scripted import ANY_NAME, Turn, scripted_server
from tests.support.granite_gguf import granite_gguf
from tests.support.needs import need
from tests.support.serving import free_port, running, serving
from tests.support.vocabularies import GRANITE, llama_cpp

# Even on the scripted engine, since these clients take many seconds to import.
pytestmark = pytest.mark.slow

QUESTION = "What is the weather in Oslo?"
ASK = {"role": "user", "content": QUESTION}
RESULT = "Snow, 17 degrees below zero"


class Forecast(BaseModel):
    city: str
    degrees: int


class Weather(BaseModel):
    """Get the weather in a city."""

    city: str


FORECAST = Forecast(city="Oslo", degrees=-17)


async def openai_chat(weather, streams, **options):
    openai = need("openai")
    async with openai.AsyncOpenAI() as client:

        async def ask(messages):
            tools = [openai.pydantic_function_tool(Weather, name="weather")]
            request = {"model": "local", "messages": messages, "tools": tools, **options}
            if not streams:
                return (await client.chat.completions.parse(**request)).choices[0].message
            async with client.chat.completions.stream(**request) as stream:
                return (await stream.get_final_completion()).choices[0].message

        first = await ask([ASK])
        (call,) = first.tool_calls
        result = {"role": "tool", "tool_call_id": call.id, "content": weather(call.function.parsed_arguments.city)}
        last = await ask([ASK, first, result])
        return last.parsed or last.content


async def openai_responses(weather, streams, **options):
    openai = need("openai")
    async with openai.AsyncOpenAI() as client:

        async def ask(**request):
            request |= {"model": "local", "tools": [openai.pydantic_function_tool(Weather, name="weather")], **options}
            if not streams:
                return await client.responses.parse(**request)
            async with client.responses.stream(**request) as stream:
                return await stream.get_final_response()

        first = await ask(input=QUESTION)
        call = first.output[-1]
        result = {"type": "function_call_output", "call_id": call.call_id}
        last = await ask(
            input=[{**result, "output": weather(call.parsed_arguments.city)}], previous_response_id=first.id
        )
        return last.output_parsed or last.output_text


async def anthropic_runner(weather, streams, **options):
    anthropic = need("anthropic")

    @anthropic.beta_async_tool(name="weather", description=Weather.__doc__)
    async def tool(city: str) -> str:
        return weather(city)

    async with anthropic.AsyncAnthropic() as client:
        request = {"model": "local", "max_tokens": 64, "messages": [ASK], "tools": [tool], "max_iterations": 2}
        (block,) = (await client.beta.messages.tool_runner(**request, stream=streams, **options).until_done()).content
        return block.parsed_output or block.text


async def openai_agents(weather, streams, **options):
    agents = need("agents")
    agent = agents.Agent(name="Forecaster", tools=[agents.function_tool(weather)], **options)
    if not streams:
        return (await agents.Runner.run(agent, QUESTION)).final_output
    run = agents.Runner.run_streamed(agent, QUESTION)
    async for _ in run.stream_events():
        pass
    return run.final_output


async def pydantic_ai(provider, weather, streams, **options):
    async def drain(context, events):
        async for _ in events:
            pass

    async with need("pydantic_ai").Agent(f"{provider}:local", tools=[weather], **options) as agent:
        return (await agent.run(QUESTION, event_stream_handler=drain if streams else None)).output


# Each client's loop, the option that types its answer, and whether its tools are strict by default.
CLIENTS = {
    "openai-chat": (openai_chat, "response_format", True),
    "openai-responses": (openai_responses, "text_format", True),
    "anthropic": (anthropic_runner, "output_format", False),
    "openai-agents": (openai_agents, "output_type", True),
    "pydantic-ai-responses": (partial(pydantic_ai, "openai"), "output_type", True),
    "pydantic-ai-chat": (partial(pydantic_ai, "openai-chat"), "output_type", True),
    "pydantic-ai-messages": (partial(pydantic_ai, "anthropic"), "output_type", False),
}


@pytest.fixture(scope="module")
def granite():
    return unspool.load(GRANITE)


@pytest.fixture(scope="module")
def scripted(granite):
    with scripted_server(granite) as server:
        yield server


@pytest.fixture(scope="module")
def event_loop():
    """openai-agents keeps one HTTP client for the process, and that belongs to a loop."""
    with asyncio.Runner() as runner:
        yield runner


@pytest.fixture
def finish(event_loop, monkeypatch):
    """Runs a client against a server, of which only the environment tells it. Gives its answer."""

    def finish(url, loop, streams, **options):
        environment = {"OPENAI_BASE_URL": f"{url}/v1", "ANTHROPIC_BASE_URL": url, "NO_PROXY": "127.0.0.1"}
        environment |= {"OPENAI_API_KEY": "dummy", "ANTHROPIC_API_KEY": "dummy", "OPENAI_AGENTS_DISABLE_TRACING": "1"}
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        asked = []

        def weather(city: str) -> str:
            """Get the weather in a city."""
            asked.append(city)
            return RESULT

        answer = event_loop.run(loop(weather, streams, **options))
        assert asked == ["Oslo"]
        return answer

    return finish


@pytest.mark.parametrize("is_typed", [False, True], ids=["text", "typed"])
@pytest.mark.parametrize("streams", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("client", CLIENTS)
def test_a_tool_loop_on_a_scripted_engine(scripted, finish, client, streams, is_typed):
    def script(prompt):
        if RESULT not in prompt:
            return Turn(calls=[("weather", {"city": "Oslo"})])
        if "final_result" in prompt:  # pydantic-ai takes a typed answer as a call
            return Turn(calls=[("final_result", dict(FORECAST))])
        return Turn(json.dumps(dict(FORECAST)) if is_typed else "It snows.")

    (url, engine), (loop, option, is_strict) = scripted, CLIENTS[client]
    engine.play(script)
    answer = finish(url, loop, streams, **({option: Forecast} if is_typed else {}))
    assert answer == (FORECAST if is_typed else "It snows.")
    first, second = engine.prompts
    assert second.startswith(first + '<tool_call>\n{"name": "weather", "arguments": {"city":')
    assert [grammar is not None for grammar in engine.grammars] == [is_strict or is_typed] * 2


@pytest.mark.parametrize(
    "client", ["openai-agents", "pydantic-ai-responses", "pydantic-ai-chat", "pydantic-ai-messages"]
)
def test_an_agent_goes_on_after_a_call_that_broke_off_and_does_not_run_it(granite, finish, client):
    broken = Turn(calls=[("weather", {"city": "Bergen or " * 100})], breaks_off="stop")
    turns = iter([broken, Turn(calls=[("weather", {"city": "Oslo"})]), Turn("It snows.")])
    # These clients make their tools strict, and by default such a call is then an error.
    with scripted_server(granite, constrain="none") as (url, engine):
        engine.play(lambda prompt: next(turns))
        assert finish(url, CLIENTS[client][0], True) == "It snows."


@pytest.fixture(scope="module")
def real_url(granite):
    server, port = need("unspool.server"), free_port()
    command = [llama_cpp("llama-server"), "-m", granite_gguf(), "--host", "127.0.0.1", "--port", port, "--offline"]
    with running([*command, "--no-webui", "-t", 1, "-c", 1024, "-np", 1], port):
        engine = server.open_engine("llamacpp", f"http://127.0.0.1:{port}")
        with serving(server.create_app(granite, engine, name=ANY_NAME, api_key="dummy")) as url:
            yield url


@pytest.mark.parametrize("client", ["openai-chat", "openai-responses", "anthropic"])
def test_a_tool_loop_on_real_granite(real_url, finish, client):
    assert "17" in finish(real_url, CLIENTS[client][0], True, extra_body={"temperature": 0})
