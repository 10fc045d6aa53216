"""Finding a template's conventions, by trying each and looking at what is rendered."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import product
from typing import Any, get_args

from unspool.chat.request import ChatMessage
from unspool.prompts.conventions import REASONING_PLACES, Conventions, ToolsPlace
from unspool.prompts.errors import RefusalError, RenderError
from unspool.prompts.probes import CALL, CONTENT, FOLLOW_UP, IDS, KEYS, NAMES, QUESTION, REASONING, VALUES, Turn
from unspool.prompts.source import Template
from unspool.signatures import Json

ASK = {"role": "user", "content": QUESTION}
ASK_AGAIN = {"role": "user", "content": FOLLOW_UP}

_SWITCH = re.compile(r"think|reason", re.IGNORECASE)
_SWITCH_VALUES = (True, False, "enabled", "disabled", "high", "none", "thinking", "no_think", 0)
_MAX_SWITCHES = 12


def attempt(
    template: Template,
    conventions: Conventions,
    messages: Sequence[ChatMessage | Json],
    tools: Sequence[Json] | None = None,
    prompt: bool = False,
    setting: Json | None = None,
) -> str:
    """What is rendered, or "" if the template refuses."""
    try:
        return conventions.render(template, messages, tools, prompt, setting or {})
    except RenderError:
        return ""


def fault(render: Callable[[], str]) -> str:
    """The error with which the template breaks; "" if it renders, or refuses on purpose."""
    try:
        render()
    except RenderError as error:
        return "" if isinstance(error, RefusalError) else str(error.__cause__ or error)
    return ""


def after_question(text: str) -> str:
    """What a rendering has after the probe's question; "" if it lacks that."""
    return text.rpartition(QUESTION)[2] if QUESTION in text else ""


def switches(template: Template) -> list[str]:
    """Variables that might turn reasoning on or off."""
    from unspool.prompts.sandbox import compiled

    return [name for name in compiled(template.source).names if _SWITCH.search(name)][:_MAX_SWITCHES]


def settings(template: Template, conventions: Conventions) -> list[Json]:
    """The default setting of the switches, and one more for each other prompt that they can give."""
    found: dict[str, Json] = {}
    changes = [{name: value} for name, value in product(switches(template), _SWITCH_VALUES)]
    for setting in [{}, *changes]:
        if prompt := attempt(template, conventions, [ASK], prompt=True, setting=setting):
            found.setdefault(prompt, setting)
    return list(found.values()) or [{}]


@lru_cache(maxsize=32)
def conventions_of(template: Template) -> Conventions:
    """Find the template's conventions. Each step builds on those before it."""
    conventions = Conventions()
    for find in (_content, _tools, _calls, _ids, _reasoning, _developer_role):
        conventions = find(template, conventions)
    return conventions


def _content(template: Template, known: Conventions) -> Conventions:
    """Find whether content is text or parts, and what stands for no tools."""
    shapes: Any = product((None, ()), ("text", "parts"))
    options = (replace(known, no_tools=empty, content=form) for empty, form in shapes)
    return next((option for option in options if QUESTION in attempt(template, option, [ASK], prompt=True)), known)


def _tools(template: Template, known: Conventions) -> Conventions:
    """Find where the tools go."""
    options = [replace(known, tools=place) for place in get_args(ToolsPlace)]
    return next((each for each in options if NAMES[0] in attempt(template, each, [ASK], Turn().tools(), True)), known)


def _calls(template: Template, known: Conventions) -> Conventions:
    """Find the form of arguments, and of empty content beside a call."""

    def merit(option: Conventions) -> tuple[int, ...]:
        text = _turn(template, option, Turn(calls=(CALL,)).message())
        misprinted = f"{{'{KEYS[0]}'" in text or f'\\"{KEYS[0]}' in text  # Python's repr, or JSON encoded twice
        if NAMES[0] not in text and VALUES[0] not in text:
            return ()
        # An empty string may bring an empty answer with it, and None the word "None".
        return (
            VALUES[0] in text,
            not misprinted,
            NAMES[0] in text,
            option.arguments == "object",
            -len("".join(text.split())),
        )

    shapes: Any = product(("", None), ("object", "text"))
    return max((replace(known, content_beside_calls=empty, arguments=form) for empty, form in shapes), key=merit)


def _ids(template: Template, known: Conventions) -> Conventions:
    """Find what the template needs of a call's id."""
    message = Turn(calls=(CALL,)).message()
    text = _turn(template, known, message)
    if IDS[0] in text and NAMES[0] not in text:
        return replace(known, ids="named")
    message["tool_calls"][0]["id"] = long_id = f"call_{IDS[1]}{IDS[2]}"
    with_long_id = _turn(template, known, message)
    refused_or_cut = not with_long_id or (IDS[0] in text and long_id not in with_long_id)
    return replace(known, ids="short") if text and refused_or_cut else known


def _reasoning(template: Template, known: Conventions) -> Conventions:
    """Find where reasoning goes."""
    turns = (Turn(REASONING, CONTENT), Turn(REASONING, calls=(CALL,)))
    tried: list[Json] = [{}]
    if names := switches(template):
        tried.append(dict.fromkeys(names, True))
    for turn, place, setting in product(turns, REASONING_PLACES, tried):
        option = replace(known, reasoning=place)
        text = attempt(template, option, [ASK, turn.message()], turn.tools(), setting=setting)
        # A template that does not know parts or blocks prints them as they are.
        if REASONING in text and not re.search(f"""['"]: ['"]{REASONING}""", text):
            return option
    return known


def _developer_role(template: Template, known: Conventions) -> Conventions:
    """Find whether the template knows the developer's role."""

    def rendered(role: str) -> str:
        return attempt(template, known, [{"role": role, "content": CONTENT}, ASK], prompt=True)

    # A template that prints any role it is given knows this one no better than another.
    text = rendered("developer")
    is_known = CONTENT in text and text != rendered("qzrole").replace("qzrole", "developer")
    return known if is_known else replace(known, developer_role="system")


def _turn(template: Template, conventions: Conventions, message: Json) -> str:
    """The rendering of a turn with a call. Some templates take the last turn for a prefill, and drop its calls."""
    last = after_question(attempt(template, conventions, [ASK, message], Turn().tools()))
    if VALUES[0] in last:
        return last
    return after_question(attempt(template, conventions, [ASK, message, ASK_AGAIN], Turn().tools())) or last
