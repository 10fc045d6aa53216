"""`unspool serve`: a server in front of an engine."""

import json
import os
from typing import Annotated, Any, Literal

from typer import Option
from typer.core import TyperCommand

from unspool.cli.options import ModelArgument, ReasoningParser, Revision, Template, ToolCallParser, load_model
from unspool.errors import InputError

_EXAMPLE_URLS = {"dynamo": "dyn://dynamo.backend.generate", "vllm-core": "tcp://127.0.0.1:29550"}


class ServeCommand(TyperCommand):
    """Takes each argument that is not given from the environment: `--engine-url` from UNSPOOL_ENGINE_URL."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        for parameter in self.params:
            variable = f"UNSPOOL_{parameter.name}".upper()
            # Kubernetes sets this one in every pod, if there is a service named unspool.
            if not (variable == "UNSPOOL_PORT" and os.environ.get(variable, "").startswith("tcp://")):
                parameter.envvar = variable


def serve(
    model: ModelArgument,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="The port to listen on.")] = 8000,
    workers: Annotated[int, Option(min=1, help="How many processes serve.")] = 1,
    api_key: Annotated[str | None, Option(help="The key that all but /health and /metrics ask for.")] = None,
    allow_origin: Annotated[
        list[str] | None,
        Option(metavar="ORIGIN", help="A web page that may call, besides those on localhost; give it again for more."),
    ] = None,
    engine: Annotated[
        Literal["transformers", "llamacpp", "vllm", "vllm-core", "sglang", "dynamo", "ollama", "completions"],
        Option(help="What generates the tokens."),
    ] = "transformers",
    engine_url: Annotated[
        str | None, Option(metavar="URL", help="Where the engine listens, or for vllm-core where it connects.")
    ] = None,
    engine_api_key: Annotated[str | None, Option(help="The engine's key.")] = None,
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
    sampling: Annotated[
        str | None, Option(metavar="JSON", help="Sampling for requests that set none. By default, the model's own.")
    ] = None,
    chat_template_kwargs: Annotated[
        str | None, Option(metavar="JSON", help="The template's variables, for requests that do not set them.")
    ] = None,
    thinking_budget: Annotated[
        int | None, Option(min=-1, help="The most tokens of reasoning, for requests that set no budget.")
    ] = None,
    revision: Revision = None,
    chat_template: Template = None,
    tool_call_parser: ToolCallParser = None,
    reasoning_parser: ReasoningParser = None,
    reasoning_field: Annotated[
        Literal["reasoning_content", "reasoning", "both"], Option(help="The field in which clients get reasoning.")
    ] = "reasoning_content",
    max_body_bytes: Annotated[
        int | None, Option(min=1, help="The largest request, apart from its images. By default, 8 MiB.")
    ] = None,
    max_images_bytes: Annotated[
        int | None, Option(min=1, help="The base64 of a request's images in all. By default, 256 MiB.")
    ] = None,
    max_concurrent_requests: Annotated[int | None, Option(min=1, help="For each worker. By default, 2048.")] = None,
    store_url: Annotated[
        str | None, Option(metavar="URL", help="A Redis or Valkey server that keeps responses. By default, memory.")
    ] = None,
    store_seconds: Annotated[
        float | None, Option(min=0.001, help="How long they are kept after their last use. By default, a day.")
    ] = None,
    store_bytes: Annotated[int | None, Option(min=1, help="How much memory they get. By default, 256 MiB.")] = None,
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"],
        Option(case_sensitive=False, help="From info down, each request gets a line."),
    ] = "info",
    record: Annotated[
        str | None, Option(metavar="FILE", help="Add each generation's prompt and output to it, for `unspool trace`.")
    ] = None,
    episodes: Annotated[
        bool, Option("--episodes", help="Keep the sampled ids of requests that name an episode, for a trainer.")
    ] = False,
    episodes_key: Annotated[str | None, Option(help="The trainer's key, to read or change an episode.")] = None,
    episodes_bytes: Annotated[
        int | None, Option(min=1, help="Past this, no episode begins. By default, 1 GiB.")
    ] = None,
    episode_seconds: Annotated[
        float | None, Option(min=0.001, help="How long an idle episode is kept. By default, a day.")
    ] = None,
    drain_timeout: Annotated[int, Option(min=0, help="Seconds that requests get to end after SIGTERM.")] = 30,
) -> None:
    """Serve OpenAI's and Anthropic's protocols in front of an engine.

    Each flag can come from the environment instead: --engine-url from UNSPOOL_ENGINE_URL, and so on.
    """
    _check_engine(engine, engine_url, workers)
    if episodes and workers > 1 and store_url is None:
        raise InputError("Any worker may get an episode's next turn, so --episodes with --workers needs --store-url.")
    try:
        from unspool.engines.text import ollama_models
        from unspool.server import Limits
        from unspool.server.process import Recipe, run
    except ModuleNotFoundError as error:
        extra = "local" if engine == "transformers" else "server"
        remedy = f"Install the extra: pip install '.[{extra}]' in a clone."
        raise InputError(f"The server needs {error.name}. {remedy}") from error

    own = None  # the model, if MODEL is Ollama's name for it
    if engine == "ollama":
        engine_url = engine_url or ollama_models.default_url()
        if engine_model in (None, model) and (own := ollama_models.find_model(model, engine_url, engine_api_key)):
            engine_model = model

    engine_options = _given(
        name=engine,
        location=engine_url or model,
        api_key=engine_api_key,
        timeout=engine_timeout,
        model=engine_model,
        dialect=grammar_dialect,
        revision=revision,
    )
    limits = _given(
        body_bytes=max_body_bytes,
        images_bytes=max_images_bytes,
        concurrent_requests=max_concurrent_requests,
        store_seconds=store_seconds,
        store_bytes=store_bytes,
        episodes_bytes=episodes_bytes,
        episode_seconds=episode_seconds,
    )
    app_options = _given(
        name=_names(model, served_model_name),
        api_key=api_key,
        allow_origins=allow_origin or None,
        sampling=_json_object("--sampling", sampling, '{"temperature": 0.6}'),
        chat_template_kwargs=_json_object("--chat-template-kwargs", chat_template_kwargs, '{"enable_thinking": false}'),
        thinking_budget=thinking_budget,
        constrain=constrain,
        reasoning_field=reasoning_field,
        limits=Limits(**limits),
        store_url=store_url,
        record=record,
        episodes=episodes,
        episodes_key=episodes_key,
    )
    loaded = load_model(own.file if own else model, tool_call_parser, reasoning_parser, revision, chat_template)
    if own:
        ollama_models.check_file(loaded, model)
        app_options["sampling"] = own.sampling | app_options.get("sampling", {})
    recipe = Recipe(loaded, engine_options, app_options)
    run(recipe, host=host, port=port, processes=workers, drain_seconds=drain_timeout, log_level=log_level)


def _check_engine(engine: str, url: str | None, workers: int) -> None:
    if engine == "transformers" and url is not None:
        raise InputError("--engine-url needs --engine to say what listens there, such as llamacpp, vllm or sglang.")
    if engine not in ("transformers", "ollama") and url is None:
        example = _EXAMPLE_URLS.get(engine, "http://127.0.0.1:8080")
        raise InputError(f"--engine {engine} needs --engine-url, such as {example}.")
    if engine == "vllm-core" and workers > 1:
        raise InputError("vLLM's core connects to one process, so --engine vllm-core needs --workers 1.")


def _given(**options: Any) -> dict[str, Any]:
    """The options that have a value. The others are left to the defaults of the function that takes them."""
    return {name: value for name, value in options.items() if value is not None}


def _names(model: str, given: list[str] | None) -> list[str]:
    """The names to serve. There is always one besides `*`, for /v1/models to list."""
    if given == ["*"]:
        return [model, "*"]
    return given or [model]


def _json_object(flag: str, text: str | None, example: str) -> dict[str, Any] | None:
    if text is None:
        return None
    expected = f"{flag} takes a JSON object, such as '{example}'"
    try:
        value = json.loads(text)
    except ValueError as error:
        raise InputError(f"{expected}, but {text!r} is not JSON: {error}.") from None
    if not isinstance(value, dict):
        raise InputError(f"{expected}, not {text!r}.")
    return value
