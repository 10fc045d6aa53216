"""Rule 23: where a template refuses or drops a message, the history is recast so that its text arrives.

`_FAULTS` has the histories on which templates fail, and for each its remedies, best first. A template gets a remedy
only if it fails without it and passes with it. No remedy moves a message, since that would spoil the engine's cache.
"""

import json
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import groupby
from typing import Any

from unspool.formats import Format
from unspool.formats.writing import write_turn
from unspool.prompts.conventions import arguments_of, reasoning_of
from unspool.prompts.discovery import attempt, conventions_of
from unspool.prompts.notations import to_json
from unspool.prompts.probes import CALL, SECOND_CALL, Turn
from unspool.prompts.source import Template

History = list[dict[str, Any]]
Recast = Callable[[History, Format], History]

_INSTRUCTIONS = ("system", "developer")


def recast(history: History, template: Template, format: Format, has_tools: bool) -> History:
    return _applied(_recasts_of(template, format, has_tools), history, format)


def _write_calls_as_text(history: History, format: Format) -> History:
    def written(message: dict[str, Any]) -> dict[str, Any]:
        functions = [call["function"] for call in message["tool_calls"]]
        calls = [(function["name"], arguments_of(function)) for function in functions]
        lines = (to_json({"name": name, "arguments": values}) for name, values in calls)
        text = write_turn(format, calls=calls) if format.reads_calls else "\n".join(lines)
        return {**_without(message, "tool_calls"), "content": _joined(message["content"], text)}

    return [written(message) if "tool_calls" in message else message for message in history]


def _say_before_calling(history: History, format: Format) -> History:
    def parts(message: dict[str, Any]) -> History:
        return [{"role": "assistant", "content": message["content"]}, {**message, "content": ""}]

    return [part for each in history for part in (parts(each) if "tool_calls" in each and each["content"] else [each])]


def _say_before_answered_calls(history: History, format: Format) -> History:
    """Some templates take such words for reasoning: they drop them after an answer, and refuse both in one turn."""
    ends = (
        index + 1
        for index, each in enumerate(history)
        if each["role"] == "assistant" and ("tool_calls" not in each or (each["content"] and reasoning_of(each)))
    )
    count = max(ends, default=0)
    return _say_before_calling(history[:count], format) + history[count:]


def _say_with_result(history: History, format: Format) -> History:
    recast: History = []
    for turn, results in _turns(history):
        if "tool_calls" in turn and turn["content"] and results:
            said = _joined(f"[Before this call, you said: {turn['content']}]", results[0]["content"])
            turn, results = {**turn, "content": ""}, [{**results[0], "content": said}, *results[1:]]
        elif "tool_calls" in turn and turn["content"]:
            (turn,) = _write_calls_as_text([turn], format)
        recast += [turn, *results]
    return recast


def _call_one_at_a_time(history: History, format: Format) -> History:
    recast: History = []
    for turn, results in _turns(history):
        *calls, last = turn.get("tool_calls") or [None]
        places = {result["tool_call_id"]: result for result in reversed(results)}
        answers = [places.pop(call["id"], None) for call in calls]
        for call, answer in zip(calls, answers, strict=True):
            recast += filter(None, [{**turn, "tool_calls": [call]}, answer])
            turn = {"role": "assistant", "content": ""}
        taken = set(map(id, answers))
        recast += [{**turn, "tool_calls": [last]} if calls else turn, *(r for r in results if id(r) not in taken)]
    return recast


def _answer_every_call(history: History, format: Format) -> History:
    recast: History = []
    for turn, results in _turns(history):
        answered = {result["tool_call_id"] for result in results}
        left = [call["id"] for call in turn.get("tool_calls", ()) if call["id"] not in answered]
        if not results and turn is history[-1]:
            left = []
        recast += [turn, *results, *({"role": "tool", "tool_call_id": id, "content": "[No result.]"} for id in left)]
    return recast


def _tell_stray_results(history: History, format: Format) -> History:
    recast: History = []
    for turn, results in _turns(history):
        ids = {call["id"] for call in turn.get("tool_calls", ())}
        recast += [_as_user(turn) if turn["role"] == "tool" else turn]
        recast += [result for result in results if result["tool_call_id"] in ids]
        recast += [_as_user(result) for result in results if result["tool_call_id"] not in ids]
    return recast


def _tell_results(history: History, format: Format) -> History:
    return [_as_user(message) if message["role"] == "tool" else message for message in history]


def _join_first_instructions(history: History, format: Format) -> History:
    count = _first_instructions(history)
    return [_merged(history[:count]), *history[count:]] if count > 1 else history


def _tell_late_instructions(history: History, format: Format) -> History:
    count = _first_instructions(history)
    return history[:count] + _tell_instructions(history[count:], format)


def _tell_instructions(history: History, format: Format) -> History:
    return [_as_user(message) if message["role"] in _INSTRUCTIONS else message for message in history]


def _tell_instructions_unless_asked(history: History, format: Format) -> History:
    """Some templates write the system prompt beside the last message, and only if that is a user's."""
    return history if history[-1]["role"] == "user" else _tell_instructions(history, format)


def _add_missing_user(history: History, format: Format) -> History:
    return history if any(message["role"] == "user" for message in history) else _start_with_user(history, format)


def _start_with_user(history: History, format: Format) -> History:
    count = _first_instructions(history)
    if count < len(history) and history[count]["role"] == "user":
        return history
    return [*history[:count], {"role": "user", "content": ""}, *history[count:]]


def _joining(*roles: str) -> Recast:
    """Joins a message of the last role to the one before it, if that has the first role and no calls."""

    def join(history: History, format: Format) -> History:
        runs: list[History] = []
        for message in history:
            if runs and (runs[-1][0]["role"], message["role"]) == roles and "tool_calls" not in runs[-1][-1]:
                runs[-1].append(message)
            else:
                runs.append([message])
        return [_merged(run) for run in runs]

    return join


def _fill_blanks(history: History, format: Format) -> History:
    return [each if each["content"] or "tool_calls" in each else {**each, "content": " "} for each in history]


def _fill_reasoning(history: History, format: Format) -> History:
    return [{"reasoning_content": " ", **each} if each["role"] == "assistant" else each for each in history]


# A letter for each message: system, developer, user, assistant, and tool. C is a turn with a call, W one with words
# too, and P one with two calls. A small letter is a message with no text.
_FAULTS: tuple[tuple[str, tuple[Recast, ...]], ...] = (
    ("UCT", (_write_calls_as_text,)),
    ("UAAU UACTAU", (_joining("assistant", "assistant"),)),
    ("UPTT UPTTAU", (_call_one_at_a_time,)),
    ("UCU UPT UCCT", (_answer_every_call,)),
    ("UWT UWTU UWTAU UCTWT", (_say_before_answered_calls, _say_before_calling, _say_with_result)),
    ("UAT UT UCTT", (_tell_stray_results,)),
    ("UCT", (_tell_results,)),
    ("SSU SDU DSU DDU", (_join_first_instructions,)),
    ("US UD SUSAU UASU UADU UCTS", (_tell_late_instructions,)),
    ("SU SUAU SUCT", (_tell_instructions_unless_asked, _tell_instructions)),
    ("S AU SAU CTU", (_add_missing_user, _start_with_user)),
    ("UCTU UCTUAU", (_joining("tool", "user"),)),
    ("UU UAUU SUUAU", (_joining("user", "user"),)),
    ("UaU u sU UCt", (_fill_blanks,)),
    ("UAU", (_fill_reasoning,)),
)
_ROLES = {"S": "system", "D": "developer", "U": "user", "T": "tool"}


@lru_cache(maxsize=64)
def _recasts_of(template: Template, format: Format, has_tools: bool) -> tuple[Recast, ...]:
    conventions, tools = conventions_of(template), Turn(calls=(CALL, SECOND_CALL)).tools() if has_tools else None

    def passes(probes: str, recasts: tuple[Recast, ...]) -> int:
        histories = [list(_probe(letters)) for letters in probes.split()]
        texts = [attempt(template, conventions, _applied(recasts, each, format), tools, True) for each in histories]
        return sum(map(_arrived, histories, texts))

    chosen: tuple[Recast, ...] = ()
    # What a remedy makes goes through those after it, so they are chosen first.
    for probes, remedies in reversed(_FAULTS):
        if (best := passes(probes, chosen)) < len(probes.split()):
            tried = [(passes(probes, (remedy, *chosen)), remedy) for remedy in remedies]
            count, remedy = max(tried, key=lambda pair: pair[0])
            chosen = (remedy, *chosen) if count > best else chosen
    return chosen


def _probe(letters: str) -> Iterator[dict[str, Any]]:
    ids: list[str] = []
    for index, letter in enumerate(letters):
        text = f"Qztext{index}" if letter.isupper() and letter not in "CP" else ""
        message: dict[str, Any] = {"role": _ROLES.get(letter.upper(), "assistant"), "content": text}
        if letter in "CWP":
            ids = [f"Qzid{index}n{number:03}" for number in range(2 if letter == "P" else 1)]
            message["tool_calls"] = [
                {"id": id, "function": {"name": CALL.name, "arguments": json.dumps({"qzkeya": f"{id}value"})}}
                for id in ids
            ]
        elif letter in "Tt":
            message["tool_call_id"] = ids.pop(0) if ids else "Qzidstray"
        yield message


def _arrived(history: History, text: str) -> bool:
    """Whether all is in the text, with every instruction after the user's messages that came before it."""
    asked = 0
    for message in history:
        words = [message["content"], *(call["id"] + "value" for call in message.get("tool_calls", ()))]
        start = asked if message["role"] in _INSTRUCTIONS else 0
        if not text or any(text.find(word, start) < 0 for word in words):
            return False
        asked = text.find(message["content"]) if message["role"] == "user" else asked
    return True


def _applied(recasts: tuple[Recast, ...], history: History, format: Format) -> History:
    for each in recasts:
        history = each(history, format)
    return history


def _turns(history: History) -> list[tuple[dict[str, Any], History]]:
    """Each message with the results that follow it."""
    turns: list[tuple[dict[str, Any], History]] = []
    for message in history:
        if turns and message["role"] == "tool":
            turns[-1][1].append(message)
        else:
            turns.append((message, []))
    return turns


def _first_instructions(history: History) -> int:
    is_instruction, run = next(groupby(history, lambda message: message["role"] in _INSTRUCTIONS))
    return len(list(run)) if is_instruction else 0


def _as_user(message: dict[str, Any]) -> dict[str, Any]:
    label = "[A tool's result:]\n" if message["role"] == "tool" else ""
    return {"role": "user", "content": label + message["content"]}


def _merged(run: History) -> dict[str, Any]:
    if len(run) == 1:
        return run[0]
    return {**run[-1], **run[0], "content": _joined(*(message["content"] for message in run))}


def _joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _without(message: dict[str, Any], key: str) -> dict[str, Any]:
    return {name: value for name, value in message.items() if name != key}
