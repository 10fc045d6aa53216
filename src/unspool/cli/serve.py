"""`unspool serve`: an OpenAI server in front of an engine."""

from typing import Annotated, Literal

from typer import Option

from unspool.cli.options import ModelArgument, ReasoningParser, ToolCallParser, load_model
from unspool.errors import InputError


def serve(
    model: ModelArgument,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="The port to listen on.")] = 8000,
    workers: Annotated[int, Option(min=1, help="How many processes serve.")] = 1,
    api_key: Annotated[str | None, Option(envvar="UNSPOOL_API_KEY", help="The key that /v1 asks for.")] = None,
    engine: Annotated[
        Literal["transformers", "llamacpp", "vllm", "sglang", "dynamo"], Option(help="What generates the ids.")
    ] = "transformers",
    engine_url: Annotated[str | None, Option(metavar="URL", help="Where the engine listens.")] = None,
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
    served_model_name: Annotated[str | None, Option(help="The name that clients use. By default, MODEL.")] = None,
    tool_call_parser: ToolCallParser = None,
    reasoning_parser: ReasoningParser = None,
    reasoning_field: Annotated[
        Literal["reasoning_content", "reasoning", "both"], Option(help="The field in which clients get reasoning.")
    ] = "reasoning_content",
    max_body_bytes: Annotated[int | None, Option(min=1, help="The largest request. By default, 8 MiB.")] = None,
    max_concurrent_requests: Annotated[int | None, Option(min=1, help="For each worker. By default, 2048.")] = None,
    drain_timeout: Annotated[int, Option(min=0, help="Seconds that requests get to end after SIGTERM.")] = 30,
) -> None:
    """Serve OpenAI's chat, completions and embeddings endpoints, in front of an engine that turns ids into ids."""
    if engine == "transformers" and engine_url is not None:
        raise InputError("--engine-url needs --engine to say what listens there: llamacpp, vllm, sglang or dynamo.")
    if engine != "transformers" and engine_url is None:
        raise InputError(f"--engine {engine} needs --engine-url, such as http://127.0.0.1:8080.")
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
        name=served_model_name or model,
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
        ),
    )
    loaded = load_model(model, tool_call_parser, reasoning_parser)
    run(loaded, settings, host=host, port=port, workers=workers, drain_seconds=drain_timeout)
