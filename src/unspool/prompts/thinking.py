"""Finding the variables by which a template switches reasoning, sets its effort and keeps that of earlier turns.

Templates call them many things. A request uses the three names below, and they are passed on to the template's own.
"""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from unspool.formats import Format
from unspool.formats.patterns import fill
from unspool.parsing.parser import MessageParser
from unspool.prompts.discovery import ASK, ASK_AGAIN, after_question, attempt, conventions_of
from unspool.prompts.probes import CALL, CONTENT, REASONING, Turn
from unspool.prompts.source import Template
from unspool.signatures import Json

SWITCH, EFFORT, KEEPER = "enable_thinking", "reasoning_effort", "preserve_thinking"

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_USUAL_EFFORTS = ("low", "medium", "high")
_OF_REASONING = re.compile("think|reason|thought", re.IGNORECASE)
_OF_EFFORT = re.compile("effort|(think|reason).*(strength|level)", re.IGNORECASE)
_NEGATIVE = re.compile("(^|_)(no|skip|disable|hide)", re.IGNORECASE)
_WORDS_FOR_ON_AND_OFF = (
    ("enabled", "disabled"),
    ("on", "off"),
    ("thinking", "chat"),
    ("think", "no_think"),
    ("/think", "/no_think"),
)
_NOT_SETTINGS = frozenset({"self", "messages", "tools", "documents", "add_generation_prompt", "bos_token", "eos_token"})
_MOST_CANDIDATES = 48


class Switch(NamedTuple):
    """A variable of the template, and its values for on and off."""

    name: str
    on: object
    off: object

    def setting(self, is_on: object) -> dict[str, object]:
        return {self.name: self.on if is_on else self.off}


class Effort(NamedTuple):
    """The variable for the effort. `levels` are those that it takes; none if any other is harmless to pass on.

    `none` is its word for that level. `is_off_by_default` says that this is also the level of a plain prompt.
    """

    name: str
    levels: tuple[str, ...]
    none: str = "none"
    is_off_by_default: bool = False

    def nearest(self, level: str) -> str:
        """The template's word for the nearest level. Only none is ever taken for none, if there is another."""
        if level not in _EFFORTS or not self.levels:
            return level
        wanted = _EFFORTS.index(level)
        nearest = min(self.levels, key=lambda each: (each == "none" != level, abs(_EFFORTS.index(each) - wanted)))
        return self.none if nearest == "none" else nearest


class ThinkingControls:
    """One template's variables for reasoning. Each is looked for when it is first needed."""

    def __init__(self, template: Template, format: Format) -> None:
        from unspool.prompts.sandbox import compiled

        self._template = template
        self._format = format
        self._conventions = conventions_of(template)
        self._strings = compiled(template.source).strings
        self._names = [name for name in compiled(template.source).inputs if name not in _NOT_SETTINGS]
        self._names = sorted(self._names, key=lambda name: not _OF_REASONING.search(name))[:_MOST_CANDIDATES]

    def translated(self, given: Json) -> Json:
        """The variables, with the template's own for each of the three general ones, unless that is given too."""
        if SWITCH not in given and EFFORT not in given and KEEPER not in given:
            return given
        variables = {name: value for name, value in given.items() if name != EFFORT or value is not None}
        level = variables.get(EFFORT)
        if self._gives_own_switch(given):
            is_on = None
        elif isinstance(level, str):
            is_on = variables.setdefault(SWITCH, level != "none")
        else:
            is_on = variables.get(SWITCH)

        if is_on is not None and self.switches:
            variables = {**self.switches[0].setting(is_on), **variables}
        elif is_on is False and level is None:
            level = "none"  # the effort is then the only switch
        elif is_on and level is None and self.effort and self.effort.is_off_by_default:
            level = "medium"
        if isinstance(level, str) and self.effort:
            variables.pop(EFFORT, None)
            variables.setdefault(self.effort.name, self.effort.nearest(level))
        if variables.get(KEEPER) is not None and self.keeper:
            variables = {**self.keeper.setting(variables[KEEPER]), **variables}
        return variables

    def is_off(self, variables: Json) -> bool:
        """Whether these variables, as translated, switch reasoning off."""
        return bool(variables) and any(variables.get(each.name, each.on) == each.off for each in self.switches)

    def overridden(self, defaults: Json, given: Json) -> Json:
        """The defaults that are left once `given` has had its say, by whichever names."""
        if not defaults or not given:
            return defaults
        switches = {SWITCH, *(each.name for each in self.switches)}
        efforts = {EFFORT, self.effort.name if self.effort else EFFORT}
        keepers = {KEEPER, self.keeper.name if self.keeper else KEEPER}
        replaced: set[str] = set()
        if given.keys() & efforts:
            replaced |= efforts | switches
        if given.keys() & switches:
            replaced |= switches | {name for name in efforts if defaults.get(name) == "none"}
        if given.keys() & keepers:
            replaced |= keepers
        return {name: value for name, value in defaults.items() if name not in replaced}

    @cached_property
    def switches(self) -> list[Switch]:
        """Every variable that turns reasoning on and off. The first is the one to use."""
        found = [switch for name in self._names if not _OF_EFFORT.search(name) and (switch := self._switch(name))]
        return sorted(found, key=lambda switch: switch.name != SWITCH)

    @cached_property
    def on(self) -> Json:
        """The variables that turn reasoning on."""
        return self.switches[0].setting(True) if self.switches else {}

    @cached_property
    def effort(self) -> Effort | None:
        names = sorted(filter(_OF_EFFORT.search, self._names), key=lambda name: name != EFFORT)
        return next(filter(None, map(self._effort, names)), None)

    @cached_property
    def keeper(self) -> Switch | None:
        """The variable that keeps the reasoning of turns before the user's last message."""
        earlier = [ASK, Turn(REASONING, CONTENT).message(), ASK_AGAIN]
        running = [ASK, Turn(REASONING, calls=(CALL,)).message()]
        for name in filter(_OF_REASONING.search, self._names):
            keeps = [self._shows_reasoning(earlier, {name: value}) for value in (True, False)]
            # One that hides all reasoning is something else.
            is_hiding = self._shows_reasoning(running, {name: True}) != self._shows_reasoning(running, {name: False})
            if keeps[0] != keeps[1] and not is_hiding and name not in self.on:
                return Switch(name, on=keeps[0], off=keeps[1])
        return None

    def _shows_reasoning(self, history: Sequence[Json], setting: Json) -> bool:
        return REASONING in attempt(self._template, self._conventions, history, None, False, {**self.on, **setting})

    def _gives_own_switch(self, given: Json) -> bool:
        return any(each.name in given for each in self.switches if each.name != SWITCH)

    def _switch(self, name: str) -> Switch | None:
        """The prompt's end tells which value is on. Where it does not, the variable's name must."""
        for first, second in self._values_to_try(name):
            prompts = self._prompt({name: first}), self._prompt({name: second})
            if not all(prompts) or prompts[0] == prompts[1]:
                continue
            leaning = self._leaning(prompts[0]) - self._leaning(prompts[1])
            if not leaning and _OF_REASONING.search(name) and CONTENT not in self._prompt({name: CONTENT}):
                leaning = -1 if _NEGATIVE.search(name) else 1
            if leaning:
                return Switch(name, first, second) if leaning > 0 else Switch(name, second, first)
        return None

    def _values_to_try(self, name: str) -> Iterator[tuple[object, object]]:
        if "budget" in name:
            yield -1, 0
            return
        if name != SWITCH:
            yield from (words for words in _WORDS_FOR_ON_AND_OFF if any(word in self._strings for word in words))
        yield True, False

    def _leaning(self, prompt: str) -> int:
        """1 if the prompt opens reasoning, -1 if it closes it, and 0 if it leaves that to the model."""
        reasoning = self._format.reasoning
        if reasoning is None:
            return 0
        if MessageParser(self._format, prompt=prompt).phase == "reasoning":
            return 1
        return -1 if prompt.rstrip().endswith(fill(reasoning.close).strip()) and after_question(prompt) else 0

    def _effort(self, name: str) -> Effort | None:
        none = "no_think" if "no_think" in self._strings else "none"
        words = {level: none if level == "none" else level for level in _EFFORTS}
        prompts = {level: self._prompt({**self.on, name: word}) for level, word in words.items()}
        if len(set(prompts.values())) == 1:
            return None
        taken = [level for level in _EFFORTS if prompts[level]]
        named = [level for level in taken if words[level] in self._strings]
        unknown = self._prompt({**self.on, name: CONTENT})
        if not unknown:
            levels = taken
        elif CONTENT.lower() in unknown.lower():
            # It prints any word that it is given, but the model has seen only some.
            levels = [level for level in taken if level in named or level in _USUAL_EFFORTS]
        elif any(prompts[level] == unknown for level in named):
            levels = named  # it would take any other word for one of these, however far off
        else:
            levels = []
        return Effort(name, tuple(levels), none, "none" in levels and prompts["none"] == self._prompt(self.on))

    def _prompt(self, setting: Json) -> str:
        return attempt(self._template, self._conventions, [ASK], None, True, setting)
