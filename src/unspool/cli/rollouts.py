"""Finding the outputs in a record: one for each sample, and for each turn that the model wrote."""

import reprlib
from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, groupby
from typing import TYPE_CHECKING, Any, Final

from msgspec import Struct
from msgspec.structs import replace

from unspool.chat.history import read_messages
from unspool.chat.request import ChatMessage
from unspool.chat.tools import read_tools
from unspool.cli.columns import ABSENT, Cell, Cells, Columns
from unspool.cli.records import Fields, Record
from unspool.cli.tools import OfferedTools, decoded, offered_tools, read_tools_file, without_nulls
from unspool.conversation.output import FINISH_REASONS, read_finish_reason, size_of_cut_row
from unspool.decoding.ids import as_ids
from unspool.errors import InputError
from unspool.formats.writing import write_turn
from unspool.model import Model, parts_of, renderer_of

if TYPE_CHECKING:
    from unspool.cli.speakers import Speakers

_PADDING: Final = (-100, -1)
# Engines write these, for one generation. Only a trainer's keys can hold a user's later messages.
_ENGINE_KEYS: Final = ("token_ids", "output_ids", "text", "content")
# A prompt that leaves the model outside any reasoning or call.
_PLAIN_PROMPT: Final = "."


class Rollout(Struct, frozen=True):
    """One output. It and its `prompt` are each ids or text, and its ids begin at `start` of the record's.

    Where a record has several outputs, `own` has the keys that tell this one from the others. Where it has a message
    that was `parsed` already, the output is that message as the model would write it.
    """

    output: list[int] | str
    prompt: list[int] | str
    tools: OfferedTools
    finish_reason: str | None
    start: int = 0
    own: Fields | None = None
    parsed: ChatMessage | None = None


class RolloutReader:
    """`columns` are like `output=generation`. `tools_file` and `finish_reason` are for records that have none."""

    def __init__(self, model: Model, columns: Sequence[str], tools_file: str | None, finish_reason: str | None) -> None:
        self._model = model
        added = model.vocabulary.added_tokens
        self._turn_ends = frozenset([*model.stop_ids, *(added[end] for end in model.format.end if end in added)])
        self._pad_id = parts_of(model).pad_id
        self._finish_reason = finish_reason
        self.columns = Columns(columns)
        self.tools = OfferedTools(None if tools_file is None else read_tools_file(tools_file))

    def check(self, record: Record) -> None:
        self.rollouts(record.read())

    def rollouts(self, fields: Fields) -> list[Rollout]:
        cells = self.columns.cells(fields)
        outputs = cells.get("outputs")
        if outputs and _is_objects(outputs.value) and (outputs.key in self.columns.required or "output" not in cells):
            rollouts = self._in_outputs(fields, outputs.key, outputs.value)
        else:
            rollouts = self._in_object(fields, cells)
        if rollouts[0].own is None:
            return rollouts
        return [_with_own(each, {"output_index": index}) for index, each in enumerate(rollouts)]

    def _in_outputs(self, fields: Fields, key: str, outputs: list[Fields]) -> list[Rollout]:
        """The rollouts in a list of objects, which share the record's other keys."""
        shared = {name: value for name, value in fields.items() if name not in (key, "finish_reason")}
        # An episode's sequences hold all its turns again, and would be on each turn's line.
        emptied: Fields = {"sequences": []} if key == "turns" else {}
        rollouts = []
        for output in outputs:
            merged = shared | _choice(output)
            found = self._in_object(merged, self.columns.cells(merged))
            rollouts += [replace(each, own={key: [output], **emptied, **(each.own or {})}) for each in found]
        return rollouts

    def _in_object(self, fields: Fields, cells: Cells) -> list[Rollout]:
        self.columns.check(fields, cells)
        tools = offered_tools(cells["tools"].value) if "tools" in cells else self.tools
        if tools.definitions is None:
            tools = self.tools
        if not _is_batch(cells["output"]):
            return self._in_sample(cells, tools)

        rollouts = []
        for index in range(len(cells["output"].value)):
            sample = _sample_of(cells, index)
            own: Fields = {cell.key: [cell.value] for cell in sample.values() if "." not in cell.key}
            own["sample_index"] = index
            rollouts += [_with_own(each, own) for each in self._in_sample(cells | sample, tools)]
        return rollouts

    def _in_sample(self, cells: Cells, tools: OfferedTools) -> list[Rollout]:
        """A rollout for each turn of one sample."""
        key, value = cells["output"].key, cells["output"].value
        reason = cells.get("finish_reason", ABSENT)
        if type(value) is list and (messages := _as_messages(value)):
            prompt = self._prompt(cells.get("prompt", ABSENT), tools)
            turns = self._in_messages(key, messages, Rollout("", prompt, tools, self._ending(key, "", reason)))
        else:
            start, output = _ids_or_text(key, value)
            if "output_length" in cells and isinstance(output, list):
                start = _output_start(cells["output_length"], len(output))
                prompt, output = output[:start], output[start:]
                mask = _mask_for(cells, prompt, 0, len(output))
            else:
                prompt = self._prompt(cells.get("prompt", ABSENT), tools)
                mask = None if isinstance(output, str) else _mask_for(cells, prompt, start, len(output))
            whole = Rollout(output, prompt, tools, self._ending(key, output, reason), start)
            if whole.finish_reason == "length" and isinstance(output, list) and not mask:
                whole = replace(whole, output=output[: size_of_cut_row(output, self._pad_id)])
            turns = _by_mask(whole, mask) if mask else self._by_template(key, whole)
        return turns if len(turns) == 1 else [_with_own(each, {}) for each in turns]

    def _in_messages(self, key: str, messages: list[Fields], whole: Rollout) -> list[Rollout]:
        """The assistant's turns in a list of messages, as TRL logs a completion."""
        try:
            read = read_messages([{"role": "assistant"} | without_nulls(each) for each in messages])
        except InputError as error:
            raise InputError(f"{key} holds messages that have been parsed already, but wrongly. {error}") from None
        said = [message for message in read if message.role == "assistant"]
        if not said:
            raise InputError(f"{key} holds messages, but none is the assistant's")

        turns = []
        is_parsed = any(message.calls or message.reasoning for message in said)
        for message in said:
            turn = replace(whole, output=message.text, prompt=_PLAIN_PROMPT if is_parsed else whole.prompt)
            if message is not said[-1]:
                turn = replace(turn, finish_reason="stop")
            if message.calls or message.reasoning:
                turns.append(replace(turn, output=self._as_written(key, message), parsed=message))
            else:
                turns += self._by_template(key, turn)
        return turns

    def _as_written(self, key: str, message: ChatMessage) -> str:
        format = self._model.format
        calls: list[tuple[str, Any]] = [(call.name, decoded(call.arguments or {})) for call in message.calls]
        if calls and not (format.reads_calls and all(isinstance(arguments, dict) for _, arguments in calls)):
            raise InputError(
                f"{key} holds calls that have been parsed already, and that this model cannot have written"
            )
        return write_turn(format, message.reasoning, message.text, calls)

    def _by_template(self, key: str, whole: Rollout) -> list[Rollout]:
        """The model's turns in a rollout that has no mask."""
        output = whole.output
        if isinstance(output, str):
            text, offsets = output, None
        elif self._turn_ends.isdisjoint(output[:-1]):
            return [whole]
        else:
            decoder = self._model.vocabulary.decoder(skip_special_tokens=False)
            pieces = [decoder.feed(token) for token in output]
            text, offsets = "".join(pieces), [0, *accumulate(map(len, pieces))]

        own = self._speakers.own_turns(text, has_user_turns=key not in _ENGINE_KEYS)
        turns = []
        for start, end, prompt in own:
            reason = whole.finish_reason if end == len(text) else "stop"
            if offsets is None:
                written = text[start:end] if end == len(text) else text[start:end].rstrip()
                turns.append(replace(whole, output=written, prompt=prompt or whole.prompt, finish_reason=reason))
            else:
                last = len(output) if end == len(text) else bisect_left(offsets, end)
                turns.append(_part_of(whole, bisect_left(offsets, start), last, reason))
        return turns

    @cached_property
    def _speakers(self) -> "Speakers":
        from unspool.cli.speakers import Speakers

        return Speakers(self._model)

    def _ending(self, key: str, output: list[int] | str, reason: Cell) -> str | None:
        """The finish reason: "stop", "length", or None if the output has to show it."""
        # SkyRL lets each environment make up reasons of its own.
        is_made_up = reason.key.startswith("stop_reason") and str(reason.value) not in FINISH_REASONS
        if reason.value is not None and not is_made_up:
            return read_finish_reason(reason.value)
        if self._finish_reason is not None:
            return None if self._finish_reason == "auto" else self._finish_reason
        # Trainers log no reason, but keep the end token. `token_ids` may well have lost it.
        return "stop" if key == "token_ids" or isinstance(output, str) else None

    def _prompt(self, cell: Cell, tools: OfferedTools) -> list[int] | str:
        key, value = cell.key, cell.value
        if value is None:
            return []
        messages = _as_messages(value) if type(value) is list else None
        if not messages:
            return _ids_or_text(key, value)[1]
        definitions = tools.definitions if isinstance(tools.definitions, list) else []
        functions = [tool for tool in definitions if isinstance(tool, dict) and tool["type"] == "function"]
        try:
            return renderer_of(self._model).text(read_messages(without_nulls(messages)), read_tools(functions), {})
        except InputError as error:
            raise InputError(f"{key} holds messages that cannot be rendered. {error}") from None


def _with_own(rollout: Rollout, keys: Fields) -> Rollout:
    return replace(rollout, own={**(rollout.own or {}), **keys})


def _choice(fields: Fields) -> Fields:
    """A chat completion's choice has its text in a message. Arrow's nulls must not hide the record's own keys."""
    own = {name: value for name, value in fields.items() if value is not None}
    if isinstance(own.get("message"), dict):
        return {"completion": [own["message"]], **own}
    return own


def _is_objects(value: Any) -> bool:
    return type(value) is list and bool(value) and all(type(each) is dict for each in value)


def _as_messages(values: list[Any]) -> list[Fields] | None:
    """The messages in a list, if that is what it holds. TRL's tables have each as JSON text."""
    if not values or type(values[0]) is int:
        return None
    if _is_objects(values):
        return values
    messages = [decoded(each) for each in values]
    if _is_objects(messages) and all("role" in each for each in messages):
        return messages
    return None


def _is_batch(cell: Cell) -> bool:
    """Whether a value is a list of outputs or of prompts, and not one."""
    key, value = cell.key, cell.value
    if type(value) is not list or not value:
        return False
    if isinstance(value[0], str):
        return not key.endswith(("ids", "tokens")) and _as_messages(value) is None
    return isinstance(value[0], list)


def _sample_of(cells: Cells, index: int) -> Cells:
    """Of the cells that have a value for each output of a batch, those of one."""
    key, outputs = cells["output"].key, cells["output"].value
    sample = {"output": Cell(key, outputs[index])}
    for role in ("prompt", "mask", "finish_reason", "output_length"):
        cell = cells.get(role, ABSENT)
        if not (_is_batch(cell) if role == "prompt" else type(cell.value) is list):
            continue
        # The samples of one prompt stand together.
        count = len(cell.value)
        if count != len(outputs) and (role != "prompt" or len(outputs) % count):
            raise InputError(f"{key} has {len(outputs)} outputs, which do not pair with the {count} of {cell.key}")
        sample[role] = Cell(cell.key, cell.value[index * count // len(outputs)])
    return sample


def _ids_or_text(key: str, value: Any) -> tuple[int, list[int] | str]:
    """The value without its padding, and how much of that came before it."""
    if type(value) is list and key != "text":
        try:
            return 0, as_ids(value)
        except InputError:
            pass
    wants_ids = key.endswith("ids")
    if isinstance(value, str) and not wants_ids:
        return 0, value
    if key == "text":
        raise InputError(f"text must be a string, not {reprlib.repr(value)}; token ids go in token_ids")
    value = decoded(value)
    if not isinstance(value, list):
        wanted = "a list of token ids" if wants_ids else "a list of token ids or a string"
        raise InputError(f"{key} must be {wanted}, not {reprlib.repr(value)}")
    kept = [index for index, token in enumerate(value) if token not in _PADDING]
    start, end = (kept[0], kept[-1] + 1) if kept else (0, 0)
    for index in range(start, end):
        if type(value[index]) is not int or value[index] < 0:
            raise InputError(f"{key}[{index}] must be an integer, 0 or more, not {reprlib.repr(value[index])}")
    return start, value[start:end]


def _output_start(length: Cell, size: int) -> int:
    """Where the output begins in slime's `tokens`, which hold the prompt too."""
    if type(length.value) is not int or not 0 <= length.value <= size:
        raise InputError(f"{length.key} must be a number from 0 to {size}, not {reprlib.repr(length.value)}")
    return size - length.value


def _mask_for(cells: Cells, prompt: list[int] | str, start: int, size: int) -> list[Any] | None:
    """For each of the output's ids, whether the model wrote it. A mask of zeros only says not to train on any."""
    if "mask" not in cells:
        return None
    key, mask = cells["mask"].key, decoded(cells["mask"].value)
    if mask is None:
        return None
    output_key, padded = cells["output"].key, decoded(cells["output"].value)
    width = size if "output_length" in cells else len(padded)
    if isinstance(mask, list) and isinstance(prompt, list) and len(mask) == len(prompt) + width:
        mask = mask if any(mask[: len(prompt)]) else mask[len(prompt) :]  # it covers the prompt too
    # Any other that is too long is out of step with the ids, and would pass results off as the model's words.
    if not isinstance(mask, list) or len(mask) < start + size or any(mask[width:]):
        raise InputError(f"{key} must have a 0 or a 1 for each of {output_key}")
    mask = mask[start : start + size]
    return mask if any(mask) else None


def _by_mask(whole: Rollout, mask: list[Any]) -> list[Rollout]:
    runs = [list(run) for is_own, run in groupby(range(len(mask)), lambda index: bool(mask[index])) if is_own]
    return [_part_of(whole, run[0], run[-1] + 1, whole.finish_reason if run is runs[-1] else None) for run in runs]


def _part_of(whole: Rollout, start: int, end: int, finish_reason: str | None) -> Rollout:
    """The turn that is these ids of a rollout's."""
    prompt = whole.prompt
    if start:
        prompt = [*(prompt if isinstance(prompt, list) else ()), *whole.output[:start]]
    return Rollout(whole.output[start:end], prompt, whole.tools, finish_reason, whole.start + start)
