"""Telling the model of other tools in mid-conversation.

Most templates list the tools at the start, where nothing may change once ids have been sampled after it. So the
template's own words about the new tools go into a system message.
"""

import os

from msgspec.structs import replace

from unspool.chat.request import ChatMessage, ChatRequest, Text, Tool
from unspool.conversation.bridge import Bridge
from unspool.derivation.markup import shared_end, shared_start
from unspool.derivation.seams import Seam
from unspool.prompts.renderer import Renderer

_CHANGED = "The tools have changed. From here on, only these can be called."
_REMOVED = "The tools have changed. From here on, none can be called."
_SYSTEM, _QUESTION = f"Qz{os.urandom(8).hex()}", f"Qz{os.urandom(8).hex()}"


def seam_with_new_tools(bridge: Bridge, renderer: Renderer, request: ChatRequest, old_tools: list[Tool]) -> Seam:
    """The seam for a request whose tools are not those that the model has seen."""
    seam = bridge.seam(request)
    if request.tools and _lists_tools(seam, bridge.seam(replace(request, tools=old_tools)), request.tools):
        return seam

    # Results must follow their calls directly, and a question is best kept last.
    messages = request.messages
    place = next((index for index, message in enumerate(messages) if message.role != "tool"), len(messages))
    notice = ChatMessage("system", (Text(_SYSTEM),))
    seam = bridge.seam(replace(request, messages=[*messages[:place], notice, *messages[place:]]))
    # The listing is guarded text that may hold the template's own tokens, so it cannot go through it again.
    text = f"{_CHANGED}\n\n{_listing(renderer, request)}" if request.tools else _REMOVED
    return seam._replace(rest=seam.rest.replace(_SYSTEM, text))


def _lists_tools(seam: Seam, with_old_tools: Seam, tools: list[Tool]) -> bool:
    """Whether the template has listed the tools again by itself, as Mistral's does before each question."""
    return seam != with_old_tools and all(tool.name in seam.rest for tool in tools)


def _listing(renderer: Renderer, request: ChatRequest) -> str:
    """What the template adds to a prompt for these tools, less the tokens that part its turns."""
    probe = replace(
        request, messages=[ChatMessage("system", (Text(_SYSTEM),)), ChatMessage("user", (Text(_QUESTION),))]
    )
    text, without = renderer.prompt_text(probe), renderer.prompt_text(replace(probe, tools=[]))
    text = text.removeprefix(shared_start(text, without))
    text = text.removesuffix(shared_end(text, without))

    vocabulary, format = renderer.vocabulary, renderer.format
    in_a_turn = "" if format.channels else "\n".join(format.markers)
    special = [spelling for spelling, token in vocabulary.added_tokens.items() if token in vocabulary.special_ids]
    for dropped in (_SYSTEM, _QUESTION, *(spelling for spelling in special if spelling not in in_a_turn)):
        text = text.replace(dropped, "\n")
    return text.strip()
