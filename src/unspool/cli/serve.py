"""`unspool serve`: a server in front of an engine."""

from typing import Annotated, Literal

from typer import Option

from unspool.cli.options import ModelArgument, ReasoningParser, Revision, Template, ToolCallParser, load_model
from unspool.errors import InputError

_EXAMPLE_URLS = {"dynamo": "dyn://dynamo.backend.generate", "vllm-core": "tcp://127.0.0.1:29550"}


def serve(
    model: ModelArgument,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="The port to listen on.")] = 8000,
    workers: Annotated[int, Option(min=1, help="How many processes serve.")] = 1,
    api_key: Annotated[str | None, Option(envvar="UNSPOOL_API_KEY", help="The key that /v1 asks for.")] = None,
    engine: Annotated[
        Literal["transformers", "llamacpp", "vllm", "vllm-core", "sglang", "dynamo"],
        Option(help="What generates the ids."),
    ] = "transformers",
    engine_url: Annotated[
        str | None, Option(metavar="URL", help="Where the engine listens, or for vllm-core where it connects.")
    ] = None,
    engine_api_key: Annotated[str | None, Option(envvar="UNSPOOL_ENGINE_API_KEY", help="The engine's key.")] = None,
    engine_timeout: Annotated[float, Option(min=0.001, help="Seconds that the engine may take for a token.")] = 300,
    engine_model: Annotated[str | None, Option(help="Which of the engine's models or LoRA adapters to use.")] = None,
    constrain: Annotated[
        Literal["auto", "all", "none"],
        Option(help="Which calls get a grammar. auto: those of strict tools, and forced ones."),
    ] = "auto",
    grammar_dialect: Annotated[
        Literal["gbnf", "structural_tag", "lark"] | None,
        Option(help="The form in which the engine takes grammars. By default, that of its default backend."),
    ] = None,
    served_model_name: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A name that clients use; give it again for more. '*' is any. By default, MODEL."),
    ] = None,
    revision: Revision = None,
    chat_template: Template = None,
    tool_call_parser: ToolCallParser = None,
    reasoning_parser: ReasoningParser = None,
    reasoning_field: Annotated[
        Literal["reasoning_content", "reasoning", "both"], Option(help="The field in which clients get reasoning.")
    ] = "reasoning_content",
    max_body_bytes: Annotated[int | None, Option(min=1, help="The largest request. By default, 8 MiB.")] = None,
    max_concurrent_requests: Annotated[int | None, Option(min=1, help="For each worker. By default, 2048.")] = None,
    store_url: Annotated[
        str | None,
        Option(envvar="UNSPOOL_STORE_URL", help="A Redis or Valkey server that keeps responses. By default, memory."),
    ] = None,
    store_seconds: Annotated[float | None, Option(min=0.001, help="How long they are kept. By default, a day.")] = None,
    store_bytes: Annotated[int | None, Option(min=1, help="How much memory they get. By default, 256 MiB.")] = None,
    drain_timeout: Annotated[int, Option(min=0, help="Seconds that requests get to end after SIGTERM.")] = 30,
) -> None:
    """Serve OpenAI's and Anthropic's protocols in front of an engine that turns ids into ids."""
    if engine == "transformers" and engine_url is not None:
        raise InputError("--engine-url needs --engine to say what listens there, such as llamacpp, vllm or sglang.")
    if engine != "transformers" and engine_url is None:
        example = _EXAMPLE_URLS.get(engine, "http://127.0.0.1:8080")
        raise InputError(f"--engine {engine} needs --engine-url, such as {example}.")
    if engine == "vllm-core" and workers > 1:
        raise InputError("vLLM's core connects to one process, so --engine vllm-core needs --workers 1.")
    try:
        from unspool.server import Limits
        from unspool.server.process import Settings, run
    except ModuleNotFoundError as error:
        extra = "local" if engine == "transformers" else "server"
        raise InputError(
            f"The server needs {error.name}. Install the extra: pip install '.[{extra}]' in a clone."
        ) from error

    settings = Settings(
        source=model,
        revision=revision,
        names=[model, "*"] if served_model_name == ["*"] else served_model_name or [model],
        store_url=store_url,
        engine=engine,
        engine_url=engine_url,
        engine_api_key=engine_api_key,
        engine_timeout=engine_timeout,
        engine_model=engine_model,
        dialect=grammar_dialect,
        constrain=constrain,
        api_key=api_key,
        reasoning_field=reasoning_field,
        limits=Limits(
            body_bytes=max_body_bytes or Limits.body_bytes,
            concurrent_requests=max_concurrent_requests or Limits.concurrent_requests,
            store_seconds=store_seconds or Limits.store_seconds,
            store_bytes=store_bytes or Limits.store_bytes,
        ),
    )
    loaded = load_model(model, tool_call_parser, reasoning_parser, revision, chat_template)
    run(loaded, settings, host=host, port=port, workers=workers, drain_seconds=drain_timeout)
