"""Cutting out of a rendered conversation the part that the model would have written."""

import re
from dataclasses import replace
from functools import cached_property, partial
from itertools import product

from unspool.derivation.markup import (
    ATOM,
    TAG,
    closer_of,
    ends_with,
    first_marker,
    last_marker,
    shared_end,
    shared_start,
    spelled,
    starts_with,
    without_end,
    without_start,
)
from unspool.errors import TemplateError
from unspool.prompts.conventions import Conventions
from unspool.prompts.discovery import ASK, ASK_AGAIN, after_question, attempt, conventions_of, fault, settings, switches
from unspool.prompts.probes import (
    CALL,
    CONTENT,
    FOLLOW_UP,
    IDS,
    NAMES,
    QUESTION,
    REASONING,
    SECOND_CALL,
    VALUES,
    Turn,
)
from unspool.prompts.template import ChatTemplate
from unspool.signatures import Json

ANSWER = Turn(content=CONTENT)
THOUGHT = Turn(REASONING, CONTENT)
ONE_CALL = Turn(calls=(CALL,))
TWO_CALLS = Turn(calls=(CALL, SECOND_CALL))
THOUGHT_AND_CALL = Turn(REASONING, calls=(CALL,))
ANSWER_AND_CALL = Turn(content=CONTENT, calls=(CALL,))

_PROBE_WORD = re.compile("|".join((CONTENT, REASONING, *NAMES, *IDS)))


class Prober:
    """Renders turns through one template.

    After the question a rendering reads: the end of the user's message, the assistant's `header`, the turn's
    `body`, and perhaps a trailer. A prompt is the same through the header, and may go on with a `prefill`.
    """

    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        self.conventions = conventions_of(template)
        self.prompt_with_tools = attempt(template, self.conventions, [ASK], ANSWER.tools(), prompt=True)
        self._takes_tools = bool(self.prompt_with_tools) and not self._tools_are_in_the_way()
        if QUESTION not in self.prompt():
            self.conventions.render(template, [ASK], None, True, {})  # raises the template's own error, if it has one
            raise TemplateError("the template does not render the user's message, so it is no chat template")
        self.settings = [setting for setting in settings(template, self.conventions) if self.prompt(setting)]
        self._from_history = self._takes_last_turn_for_prefill()
        self._thinking = self._setting_that_renders_reasoning()
        self._user_end = after_question(self._render([ASK], ANSWER))
        self.lead = self._without_reasoning_opener(self._shared_lead())
        self.header = without_start(self.lead, shared_start(self.lead, self._user_end, ATOM)).strip()
        self._trailer = self._find_trailer()

    @cached_property
    def prefilled_opener(self) -> str:
        """The end of the header, if it also starts each call: the prompt then supplies it for the first."""
        calls = self.body(TWO_CALLS)
        if not calls.lstrip().startswith(NAMES[0]) or NAMES[1] not in calls:
            return ""
        return last_marker(shared_end(self.lead, calls.partition(NAMES[1])[0], ATOM))

    def prompts(self) -> list[str]:
        """The prompt under each setting, with tools and without."""
        offers = product((ANSWER.tools(), None), self.settings)
        return [attempt(self.template, self.conventions, [ASK], tools, True, setting) for tools, setting in offers]

    def fault_in(self, turn: Turn) -> str:
        """The error with which the template breaks on a turn that has no `body`; "" if it only refuses it."""
        messages = [ASK, self._message(turn)]
        if self._from_history:
            messages.append(ASK_AGAIN)
        return self._fault(self.conventions, messages, self._takes_tools)

    def fault_in_calls(self) -> str:
        """For a template that shows no calls: an error that a call causes, in any shape that it might want."""
        shows_calls = VALUES[0] in self.body(ANSWER_AND_CALL)
        for empty, form, after in product(("", None), ("object", "text"), ([], [ASK_AGAIN])):
            shape = replace(self.conventions, content_beside_calls=empty, arguments=form)  # type: ignore[arg-type]
            if error := self._fault(shape, [ASK, self._message(ANSWER_AND_CALL), *after], self._takes_tools):
                return error
            error = self._fault(shape, [ASK, self._message(ONE_CALL), *after], self._takes_tools)
            # One that knows nothing of calls may break just the same on an empty turn.
            if error and (shows_calls or error != self._fault_in_empty_turn(empty)):
                return error
        return ""

    def fault_in_tools(self) -> str:
        """The error with which the template breaks when it is given tools; "" if it does not."""
        return "" if self.prompt_with_tools else self._fault(self.conventions, [ASK], True)

    def _fault(self, conventions: Conventions, messages: list[Json], tools: bool) -> str:
        return fault(partial(conventions.render, self.template, messages, ANSWER.tools() if tools else None, False, {}))

    def _fault_in_empty_turn(self, content: str | None) -> str:
        ask: Json = ASK
        if self.conventions.content == "parts":
            ask = {**ASK, "content": [{"type": "text", "text": QUESTION}]}
        return fault(partial(self.template.render, [ask, {"role": "assistant", "content": content}], None, False))

    def _tools_are_in_the_way(self) -> bool:
        """Whether tools are listed between the question and the turn, and a call is written without them too."""
        if NAMES[0] not in after_question(self.prompt_with_tools):
            return False
        return VALUES[0] in attempt(self.template, self.conventions, [ASK, self._message(ONE_CALL), ASK_AGAIN])

    def drops_from_history(self, text: str) -> bool:
        """Whether the template leaves out `text` where it starts the answer of an earlier turn."""
        messages = [ASK, Turn(content=text + CONTENT).message(), ASK_AGAIN, Turn(content=FOLLOW_UP).message()]
        rendered = self._render([*messages, ASK_AGAIN], ANSWER)
        return CONTENT in rendered and REASONING not in rendered

    def prompt(self, setting: Json | None = None) -> str:
        """The prompt for the probe's question, under a setting of the switches."""
        return self._render([ASK], ANSWER, setting, prompt=True)

    def prefill(self, setting: Json | None = None) -> str:
        """What the prompt writes of the assistant's turn."""
        return self._after_header(after_question(self.prompt(setting)))

    def body(self, turn: Turn) -> str:
        """The turn from after its header through its end marker; "" if the template refuses it."""
        text = self._rendered(turn, self._thinking if turn.reasoning else None)
        return without_end(self._after_header(text), self._trailer)

    def in_history(self, turn: Turn, next_message: Json = ASK_AGAIN) -> str:
        """From after the turn's header up to the text of the next message."""
        return self._after_header(self._followed(turn, None, next_message))

    def _render(self, messages: list[Json], turn: Turn, setting: Json | None = None, prompt: bool = False) -> str:
        """Render the messages with tools that fit the turn; "" if the template refuses."""
        # A template that stumbles over a schema may still write the call.
        offers = (turn.tools(), ANSWER.tools()) if self._takes_tools else (None,)
        texts = (attempt(self.template, self.conventions, messages, tools, prompt, setting) for tools in offers)
        return next(filter(None, texts), "")

    def _message(self, turn: Turn) -> Json:
        return turn.message(named_ids=self.conventions.ids == "named")

    def _last(self, turn: Turn, setting: Json | None = None) -> str:
        """What follows the question, with the turn as the last message."""
        return after_question(self._render([ASK, self._message(turn)], turn, setting))

    def _followed(self, turn: Turn, setting: Json | None = None, next_message: Json = ASK_AGAIN) -> str:
        """What follows the question, with a message after the turn, up to that message's text."""
        text = after_question(self._render([ASK, self._message(turn), next_message], turn, setting))
        return text.partition(FOLLOW_UP)[0]

    def _rendered(self, turn: Turn, setting: Json | None = None) -> str:
        """What follows the question, with the turn wherever the template writes it in full."""
        return self._followed(turn, setting) if self._from_history else self._last(turn, setting)

    def _takes_last_turn_for_prefill(self) -> bool:
        """Whether the template writes a last turn as one to be continued, and so not in full."""
        turns = ((ONE_CALL, VALUES[0]), (ANSWER, CONTENT))
        if any(word not in self._last(turn) and word in self._followed(turn) for turn, word in turns):
            return True
        # Such a template may also go on from the prompt's opener of reasoning, with the answer.
        prompt, earlier = after_question(self.prompt()), self._followed(ANSWER)
        opener = without_start(prompt, shared_start(prompt, earlier, ATOM)).strip()
        opens = closer_of(opener) and CONTENT in earlier and not self.conventions.reasoning
        return bool(opens) and starts_with(self._last(ANSWER), prompt + CONTENT)

    def _setting_that_renders_reasoning(self) -> Json:
        if not self.conventions.reasoning:
            return {}
        options = [*self.settings, dict.fromkeys(switches(self.template), True)]
        for turn in (THOUGHT, THOUGHT_AND_CALL):
            for setting in options:
                if REASONING in self._rendered(turn, setting):
                    return setting
        return {}

    def _shared_lead(self) -> str:
        """What follows the question in every prompt and before every turn."""
        turns = [self._rendered(ANSWER), self._followed(ANSWER), self._rendered(ONE_CALL)]
        turns.append(self._rendered(THOUGHT, self._thinking))
        starts = [text[: found.start()] for text in turns if (found := _PROBE_WORD.search(text))]
        prompts = [self._aligned_prompt(setting, "".join(starts[:1])) for setting in self.settings]
        lead, *others = [*prompts, *starts]
        for text in others:
            lead = shared_start(lead, text, ATOM)
        last = "".join(TAG.findall(lead)[-1:])
        words = [re.match(r"\w+(.*)", without_start(text, lead)) for text in prompts]
        if last and lead.endswith(last) and all(word and TAG.match(word[1]) for word in words):
            return lead.removesuffix(last)  # the cut fell inside a marker of several tokens
        return lead

    def _aligned_prompt(self, setting: Json, start: str) -> str:
        """The setting's prompt, less any words to the model that it has before the header and `start` lacks."""
        prompt = after_question(self.prompt(setting))
        header = without_start(prompt, after_question(self._render([ASK], ANSWER, setting)))
        marker = first_marker(header)
        if marker and marker in start and not starts_with(start, without_end(prompt, header)):
            return start.partition(marker)[0] + header
        return prompt

    def _without_reasoning_opener(self, lead: str) -> str:
        """The lead, less an opener of reasoning at its end.

        Where every prompt and turn opens reasoning, if only to close it, the opener looks like part of the lead.
        """
        opener = last_marker(lead)
        prefills = [without_start(after_question(self.prompt(setting)), lead) for setting in self.settings]
        followers = [*prefills, without_start(self._rendered(ANSWER), lead)]
        closers = [closer_of(opener)]
        before, found, after = without_start(self._rendered(THOUGHT, self._thinking), lead).partition(REASONING)
        if found and not before.strip() and not all(map(str.strip, prefills)):
            if closers[0] and starts_with(after, closers[0]):
                return without_end(lead, opener)
            closers.append(first_marker(after.partition(CONTENT)[0]))
        is_closed = any(starts_with(text, closer) for closer in closers if closer for text in followers)
        return without_end(lead, opener) if is_closed else lead

    def _after_header(self, text: str) -> str:
        """The text from where the model starts to write."""
        if starts_with(text, self.lead):
            return without_start(text, self.lead)
        for header in filter(None, (self.header, last_marker(self.lead))):
            if found := re.search(spelled(header), text):
                return text[found.end() :]
        return without_start(text, shared_start(text, self.lead, ATOM))

    def _find_trailer(self) -> str:
        """What follows a turn's end: a prompt or reminder that was not asked for, or the next message's header."""
        tail = self._rendered(ANSWER).partition(CONTENT)[2]
        if self.template.eos_token and self.template.eos_token in tail:
            return tail.partition(self.template.eos_token)[2]
        if self._from_history:
            trailer = shared_end(tail, self.prompt().partition(QUESTION)[0], ATOM)
            return without_start(trailer, first_marker(tail))
        trailer = without_start(tail, shared_start(tail, self._followed(ANSWER).partition(CONTENT)[2]))
        ends_users_turn_too = ends_with(self._user_end, trailer) and not ends_with(trailer, self._user_end)
        if not trailer.strip() or not ends_users_turn_too:
            return ""
        end = first_marker(self._user_end)
        return tail.partition(end)[2] if end in without_end(tail, trailer) else trailer
