"""`unspool inspect`: a model's format, where it came from, and how it was proved."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from unspool.chat.history import read_messages
from unspool.chat.request import ChatRequest
from unspool.chat.tools import read_tools
from unspool.cli.console import tell, visible
from unspool.cli.options import Revision, Template
from unspool.cli.tools import read_tools_file
from unspool.decoding.loaders.reading import decode_file
from unspool.decoding.loaders.settings import TokenizerSettings
from unspool.decoding.loaders.sources import load_vocabulary
from unspool.decoding.rules import DecodingRules
from unspool.decoding.vocabulary import Vocabulary
from unspool.derivation.derive import examine, is_unreadable
from unspool.derivation.seams import Seams
from unspool.derivation.search import search
from unspool.errors import LoadError, RequestError, TemplateError
from unspool.formats import Format
from unspool.formats.writing import write_turn
from unspool.model import Model, renderer_of
from unspool.prompts.discovery import ASK
from unspool.prompts.probes import Turn, calling
from unspool.prompts.thinking import Switch, ThinkingControls
from unspool.templates import ChatTemplate, Finding

_TEMPLATE_SUFFIXES = (".jinja", ".jinja2", ".j2")
_LARGEST_TEMPLATE = 1_000_000
_SOURCES = {
    "response_template": "the checkpoint's response_template",
    "template": "the chat template",
    "model_type": "the model's type",
    "vocabulary": "the marker tokens in the vocabulary",
    "default": "nothing, so it is plain text",
}
_REASONING, _CONTENT = "The user wants the forecast.", "I will look it up."
_CALL = ("get_weather", {"city": "Oban", "days": 3})


def inspect(
    model: Annotated[
        str,
        typer.Argument(metavar="MODEL", help="A hub id, a model folder, a tokenizer or GGUF file, or a template file."),
    ],
    as_json: Annotated[
        bool, typer.Option("--json", help="Write only the format, as a file that the parser flags accept.")
    ] = False,
    grammar: Annotated[
        Literal["gbnf", "structural_tag", "lark"] | None,
        typer.Option(help="Write only the grammar of a turn, for the tools in --tools or for an example."),
    ] = None,
    tools: Annotated[str | None, typer.Option(metavar="FILE", help="OpenAI tool definitions, for --grammar.")] = None,
    revision: Revision = None,
    chat_template: Template = None,
) -> None:
    """Show a model's format, where it came from, what its template needs, an example, and each probe's result."""
    source = _template_in(Path(model))
    if source is None:
        vocabulary = load_vocabulary(model, revision, chat_template)
        finding = search(vocabulary)
    else:
        vocabulary = _without_tokens(source)
        finding = examine(ChatTemplate(source))
    loaded = Model(vocabulary, finding.format)
    if as_json:
        print(finding.format.to_json().rstrip())
    elif grammar:
        _print_grammar(loaded, grammar, read_tools_file(tools) if tools else calling(_CALL[0], **_CALL[1]).tools())
    else:
        sections = (
            _summary(finding),
            _prompts(loaded),
            _markers(finding.format),
            _example(finding.format),
            _probes(finding),
        )
        print("\n\n".join(filter(None, ("\n".join(lines) for lines in sections))))
    does_not_run = finding.problem and not finding.probes and finding.source == "default"
    if is_unreadable(finding) or does_not_run or (finding.fault and not finding.format.reads_calls):
        raise TemplateError(finding.problem)
    if finding.problem:
        tell(f"warning: {finding.problem}")


def _without_tokens(template: str) -> Vocabulary:
    return TokenizerSettings(chat_templates={"default": template}).vocabulary(DecodingRules([]), None)


def _print_grammar(model: Model, dialect: str, tools: list[Any]) -> None:
    prompt = ""
    if model.vocabulary.checkpoint.chat_templates:
        prompt = renderer_of(model).text(read_messages([ASK]), read_tools(tools), {})
    grammar = model.grammar(tools, prompt=prompt)
    print(getattr(grammar, dialect)().rstrip())
    for tool, path, keyword in grammar.unenforced:
        tell(f"warning: the grammar does not hold {tool} to {keyword} at {path}")


def _template_in(path: Path) -> str | None:
    """The template, if the path names a file that holds one and no tokenizer."""
    is_named_so = path.suffix.lower() in _TEMPLATE_SUFFIXES and not os.path.isdir(path)
    if not (is_named_so or (os.path.isfile(path) and path.stat().st_size < _LARGEST_TEMPLATE)):
        return None
    try:
        text = decode_file(path.read_bytes())
    except (OSError, UnicodeError) as error:
        if not is_named_so:
            return None
        reason = f"cannot be read: {error.strerror}" if isinstance(error, OSError) else "is not text; save it as UTF-8"
        raise LoadError(f"The template {path} {reason}.") from error
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        return text if is_named_so or "{%" in text else None
    source = document.get("chat_template") if isinstance(document, dict) and len(document) == 1 else None
    return source if isinstance(source, str) else None


def _row(label: str, text: str) -> str:
    return f"  {label:<22}{visible(text)}".rstrip()


def _summary(finding: Finding) -> Iterator[str]:
    def describe(present: bool, name: str) -> str:
        if name:
            return f"{name} (built in)"
        return "derived" if present else "none"

    format = finding.format
    yield "Format"
    yield _row("decided by", _SOURCES[finding.source])
    yield _row("calls", describe(format.reads_calls, finding.calls))
    yield _row("reasoning", describe(format.reasoning is not None, finding.reasoning))
    yield from (_row("note", note) for note in finding.notes)


def _prompts(model: Model) -> Iterator[str]:
    """What the template does with a history, how it is told to reason, and which remedies it needs."""
    if (template := ChatTemplate.of(model.vocabulary.checkpoint, tools=True)) is None:
        return
    yield "Prompts"
    yield _earlier_turns(model, template)
    try:
        adapter = renderer_of(model).adapter(has_tools=True)
    except RequestError:  # the row above has the reason
        return
    yield from _thinking(adapter.thinking)
    remedies = adapter.remedies.descriptions()
    if adapter.cutting_markers:
        remedies.append(f"it is kept from cutting an assistant's text at {' '.join(adapter.cutting_markers)}")
    yield from (_row("remedy", remedy) for remedy in remedies or ["none needed"])


def _thinking(controls: ThinkingControls) -> Iterator[str]:
    def describe(switch: Switch) -> str:
        return f"{switch.name}={json.dumps(switch.on)}, or {json.dumps(switch.off)} for off"

    yield _row("thinking switch", describe(controls.switches[0]) if controls.switches else "none")
    if effort := controls.effort:
        levels = ", ".join(map(effort.nearest, effort.levels))
        yield _row("thinking effort", f"{effort.name}: {levels}" if levels else effort.name)
    if controls.keeper:
        yield _row("keep earlier thinking", describe(controls.keeper))


def _earlier_turns(model: Model, template: ChatTemplate) -> str:
    """Whether a conversation that is built turn by turn is the same as its whole rendering."""
    tools = Turn().tools() if model.format.reads_calls else []
    seams = Seams(renderer_of(model), ChatRequest(messages=[], tools=read_tools(tools)))
    try:
        own = examine(template).format  # tokens for reasoning, of which the template knows nothing, do not count
        change = seams.rewrites(thinks=bool(own.reasoning or own.channels))
        return _row("earlier turns", f"rewritten by the template: {change}" if change else "left alone by the template")
    except (TemplateError, RequestError) as error:
        return _row("earlier turns", f"cannot be extended: {error}")


def _markers(format: Format) -> Iterator[str]:
    rows: list[tuple[str, str]] = []
    if reasoning := format.reasoning:
        rows += [("reasoning opens", reasoning.open), ("reasoning closes", reasoning.close)]
        rows.append(("output starts in", "reasoning, where there is no prompt" if reasoning.starts_open else ""))
    if channels := format.channels:
        rows += [("message starts", channels.start), ("body starts", channels.body)]
        rows += [("message ends", end) for end in channels.ends]
    for syntax in format.calls:
        rows += [("calls open", syntax.open), ("call starts", syntax.head), ("arguments", repr(syntax.arguments))]
        rows += [("call ends", syntax.tail), ("between calls", syntax.separator), ("calls close", syntax.close)]
    rows.append(("turn starts after", format.turn_start))
    rows.append(("call id", format.call_id if format.reads_calls else ""))
    for label, markers in (
        ("content opens", format.content_open),
        ("dropped", format.noise),
        ("turn ends", format.end),
    ):
        rows += [(label, marker) for marker in markers]
    if shown := [_row(label, text) for label, text in rows if text.strip()]:
        yield from ("Markers", *shown)


def _example(format: Format) -> Iterator[str]:
    """A turn in this format, cut into the parts that go to each field of the message."""
    name, arguments = _CALL
    text = write_turn(format, _REASONING, _CONTENT, [_CALL] if format.reads_calls else [])
    yield "Example"
    for label, field in (("reasoning", _REASONING), ("content", _CONTENT)):
        if field in text:
            before, _, text = text.partition(field)
            if before.strip():
                yield _row("marker", before)
            yield _row(label, field)
    if text.strip():
        yield _row("call" if format.reads_calls else "marker", text)
    if format.reads_calls:
        yield _row("  which is", f"{name}({', '.join(f'{key}={value!r}' for key, value in arguments.items())})")


def _probes(finding: Finding) -> Iterator[str]:
    if finding.probes:
        yield "Probes"
    for probe in finding.probes:
        yield _row(probe.name, f"{probe.status}: {probe.detail}" if probe.detail else probe.status)
        if probe.status == "failed":
            yield _row("  written as", probe.output.strip())
