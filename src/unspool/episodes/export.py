"""An episode as a trainer takes it: its turns, and a sequence for each way through them."""

from collections.abc import Callable, Sequence
from typing import Any, Final

from unspool.episodes.turns import ID_BYTES, Details, StoredTurn, path_to, unpack_ids, unpack_logprobs
from unspool.errors import RequestError
from unspool.message import Message, ToolCall

Fields = dict[str, Any]


def export(turns: Sequence[StoredTurn], shape: str | None = None) -> Fields:
    """All the turns and sequences, as JSON can hold them. A `shape` gives the sequences a trainer's own names."""
    if shape is not None and shape not in SHAPES:
        raise RequestError(f"shape must be one of {', '.join(SHAPES)}, not {shape!r:.80}.", "shape")
    details = [turn.details for turn in turns]
    sequences = _sequences(turns, details)
    if shape is not None:
        sequences = [{**SHAPES[shape](each), "replaced": each["replaced"]} for each in sequences]
    return {"turns": [_turn(turn, each) for turn, each in zip(turns, details, strict=True)], "sequences": sequences}


def _turn(turn: StoredTurn, details: Details) -> Fields:
    ids, provenance = unpack_ids(turn.output).tolist(), details.provenance
    calls = [ToolCall(call.id, call.name, call.arguments) for call in turn.calls]
    ends = [*(start for start, _ in provenance.weight_versions[1:]), len(ids)]
    return {
        "parent": turn.place.parent,
        "branch": details.branch,
        "differences": details.differences,
        "delivered": turn.delivered,
        "prompt_ids": unpack_ids(turn.prompt).tolist(),
        "token_ids": ids,
        "logprobs": unpack_logprobs(turn.logprobs).tolist(),
        "inserted": [list(each) for each in provenance.inserted],
        "message": Message(turn.content, turn.reasoning, calls).to_dict(),
        "finish_reason": details.finish_reason,
        "spans": [dict(zip(("field", "start", "end", "index"), span, strict=True)) for span in details.spans],
        "problems": [
            {"kind": each.kind, "raw": each.raw, "detail": each.detail, "tokens": each.tokens and list(each.tokens)}
            for each in details.problems
        ],
        "sampling": provenance.sampling,
        "constrained": provenance.constrained,
        "weight_versions": [
            {"version": version, "start": start, "end": end}
            for (start, version), end in zip(provenance.weight_versions, ends, strict=False)
        ],
    }


def _sequences(turns: Sequence[StoredTurn], details: list[Details]) -> list[Fields]:
    """One for each delivered turn that leads to no other."""
    leads_on: set[int | None] = set()
    leaves = []
    for number in reversed(range(len(turns))):  # a turn is stored after its parent
        if turns[number].delivered and number not in leads_on:
            leaves.append(number)
        if turns[number].delivered or number in leads_on:
            leads_on.add(turns[number].place.parent)

    # Of the requests with one history, the client went on with the one that leads on, or else with the last.
    kept_request = {}
    for number in sorted(range(len(turns)), key=lambda each: (each in leads_on, turns[each].delivered)):
        kept_request[turns[number].place] = details[number].request
    replaced = {leaf for leaf in leaves if details[leaf].request != kept_request[turns[leaf].place]}
    # Those come last, so that a trainer who drops them loses no shared turn.
    leaves.sort(key=lambda leaf: (leaf in replaced, leaf))
    trained: set[int] = set()
    return [_sequence(turns, details, leaf, trained) | {"replaced": leaf in replaced} for leaf in leaves]


def _sequence(turns: Sequence[StoredTurn], details: list[Details], leaf: int, trained: set[int]) -> Fields:
    """The ids from a root through a leaf. Turns that are `trained` in another sequence are outside its mask."""
    ids: list[int] = []
    mask: list[int] = []
    logprobs: list[float] = []
    ranges = []
    for number in path_to(turns, leaf):
        turn = turns[number]
        ids += unpack_ids(turn.prompt)
        start = len(ids)
        ids += unpack_ids(turn.output)
        ranges.append({"turn": number, "start": start, "end": len(ids)})
        mask += [0] * (len(ids) - len(mask))
        logprobs += [0.0] * (len(ids) - len(logprobs))
        if turn.delivered and number not in trained:
            trained.add(number)
            mask[start:] = [1] * (len(turn.output) // ID_BYTES)
            logprobs[start:] = unpack_logprobs(turn.logprobs)
            for first, end in details[number].provenance.inserted:
                mask[start + first : start + end] = [0] * (end - first)
    return {
        "token_ids": ids,
        "loss_mask": mask,
        "logprobs": logprobs,
        "prompt_length": ranges[0]["start"],
        "turns": ranges,
        "finish_reason": details[leaf].finish_reason,
    }


def _for_trl(sequence: Fields) -> Fields:
    """A row of what a `rollout_func` returns."""
    start = sequence["prompt_length"]
    return {
        "prompt_ids": sequence["token_ids"][:start],
        "completion_ids": sequence["token_ids"][start:],
        "logprobs": sequence["logprobs"][start:],
        "env_mask": sequence["loss_mask"][start:],
    }


def _for_verl(sequence: Fields) -> Fields:
    """The fields of an `AgentLoopOutput`, whose turns are the user's as well as the assistant's."""
    start = sequence["prompt_length"]
    return {
        "prompt_ids": sequence["token_ids"][:start],
        "response_ids": sequence["token_ids"][start:],
        "response_mask": sequence["loss_mask"][start:],
        "response_logprobs": sequence["logprobs"][start:],
        "num_turns": 2 * len(sequence["turns"]),
    }


def _for_slime(sequence: Fields) -> Fields:
    """The fields of a `Sample`."""
    start = sequence["prompt_length"]
    return {
        "tokens": sequence["token_ids"],
        "response_length": len(sequence["token_ids"]) - start,
        "loss_mask": sequence["loss_mask"][start:],
        "rollout_log_probs": sequence["logprobs"][start:],
        "status": "truncated" if sequence["finish_reason"] == "length" else "completed",
    }


SHAPES: Final[dict[str, Callable[[Fields], Fields]]] = {"trl": _for_trl, "verl": _for_verl, "slime": _for_slime}
