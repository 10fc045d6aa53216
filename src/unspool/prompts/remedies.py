"""What can be done for a template that refuses, drops or muddles a part of a request."""

from dataclasses import dataclass, field, fields


def _remedy(description: str) -> bool:
    return field(default=False, metadata={"description": description})


@dataclass(frozen=True)
class Remedies:
    """The remedies that one template needs. `diagnosis` chooses them, and `recasts` applies those for messages."""

    # Each of these has a probe of its own.
    list_tools: bool = _remedy("tools are listed in the system prompt")
    check_tools: bool = _remedy("what it leaves out of a tool's schema is added to the tool's description")
    order_results: bool = _remedy("results are put in the order of their calls")
    unquote_results: bool = _remedy("a result is written as it is, and not as a JSON string")
    reasoning_as_text: bool = _remedy("reasoning is written into the content")

    # These are tried together, on the same histories. The mildest come first.
    results_follow_calls: bool = _remedy("what stands between a call and its result comes after the result")
    join_instructions: bool = _remedy("the first system and developer messages are joined")
    reminders_as_user: bool = _remedy("a system message after a result becomes the user's")
    instructions_after_user_as_user: bool = _remedy("a system message after a user's becomes the user's")
    instructions_after_turn_as_user: bool = _remedy("a system message after an assistant's turn becomes the user's")
    strays_as_user: bool = _remedy("a result with no call becomes the user's text")
    join_users: bool = _remedy("a user's messages in a row are joined")
    join_assistants: bool = _remedy("an assistant's messages in a row are joined")
    add_user: bool = _remedy("a conversation with no user's message gets an empty one")
    start_with_user: bool = _remedy("a conversation that no user starts gets an empty message first")
    keep_loop: bool = _remedy("a message after a result does not end the running tool loop")
    user_in_result: bool = _remedy("a user's message after a result is added to the result")
    drop_blank_instructions: bool = _remedy("a system prompt with no text is left out")
    fill_blanks: bool = _remedy("a message with no text gets a space")
    one_call_at_a_time: bool = _remedy("each call gets a turn of its own, followed by its result")
    answer_every_call: bool = _remedy("a call with no result gets one that says so")
    words_after_reasoning: bool = _remedy("words beside a call follow the reasoning, in the running tool loop")
    words_apart_once_answered: bool = _remedy("words beside a call get a turn of their own, once an answer follows")
    words_apart: bool = _remedy("words beside a call get a turn of their own")
    words_in_result: bool = _remedy("words beside a call are noted in its result")
    fill_reasoning: bool = _remedy("a turn with no reasoning gets a space")

    # The last resorts change nearly every prompt, so no rare history is reason enough for one.
    system_as_user_unless_asked: bool = _remedy("the system prompt becomes the user's, unless a user speaks last")
    system_as_user: bool = _remedy("the system prompt becomes the user's")
    results_as_user: bool = _remedy("results become the user's text")
    calls_as_text: bool = _remedy("calls are written into the content")

    def descriptions(self) -> list[str]:
        """What each remedy that is in use does, for people to read."""
        return [each.metadata["description"] for each in fields(self) if getattr(self, each.name)]


_NAMES = [each.name for each in fields(Remedies)]
TRIED_TOGETHER = tuple(_NAMES[_NAMES.index("results_follow_calls") :])
LAST_RESORTS = tuple(_NAMES[_NAMES.index("system_as_user_unless_asked") :])
