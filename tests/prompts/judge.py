"""What must hold of a prompt on any template, checked on seeded histories that are shaped as real agents send them.

Every text of a history is a word that stands nowhere else, so the judge needs to know nothing of a template's markup.
"""

import json
import random
import re
from itertools import count, groupby, pairwise, product

import unspool
from tests.support.needs import need
from tests.support.real_templates import BOS, EOS

PICTURE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
CLOCK = re.compile(r"\d\d:\d\d:\d\d")  # some templates read it
WORD = re.compile(r"Zq[a-z]+\d+z")


def function(name, description, **parameters):
    schema = {"type": "object", **parameters}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


def text_field(description):
    return {"type": "string", "description": description}


PLAIN_TOOLS = [function("Zqtool0z", "Zqabout0z", properties={"Zqkey0z": text_field("Zqabout1z")}, required=["Zqkey0z"])]
# As pydantic, zod and MCP servers write them.
RICH_TOOLS = [
    *PLAIN_TOOLS,
    {"type": "function", "function": {"name": "Zqtool1z"}},
    function(
        "Zqtool2z",
        "Zqabout2z",
        properties={
            "Zqkey1z": {"$ref": "#/$defs/Node"},
            "Zqkey2z": {"anyOf": [{"type": "string", "enum": ["Zqenum0z", "Zqenum1z"]}, {"type": "null"}]},
            "Zqkey3z": {"type": ["null", "array"], "items": {"type": "string", "pattern": "Zqpattern0z"}},
        },
        **{
            "$defs": {"Node": {"properties": {"Zqkey4z": text_field("Zqabout3z"), "Zqkey5z": {"$ref": "#/$defs/Node"}}}}
        },
    ),
    function(
        "Zqtool3z",
        "Zqabout4z",
        properties={
            "description": text_field("Zqabout5z"),
            "Zqkey6z": {"type": "integer", "maximum": 86421, "enum": [86420, 86419], "default": 86420},
            "Zqkey7z": {"oneOf": [{"const": "Zqenum2z"}, {"type": "object", "properties": {"Zqkey8z": True}}]},
            "Zqkey9z": {
                "type": "array",
                "items": {"type": "object", "properties": {"Zqkey10z": text_field("Zqabout6z")}},
            },
            "Zqkey11z": {"type": "object", "additionalProperties": {"type": "string", "format": "Zqformat0z"}},
        },
    ),
]


class Agent:
    """Writes a history. A letter stands for each message; see `write`."""

    def __init__(self, reasons):
        self.messages, self.reasons, self._open, self._numbers = [], reasons, [], count()

    def word(self, kind):
        return f"Zq{kind}{next(self._numbers)}z"

    def write(self, letters):
        """System, Developer, User, an Image from the user, an Answer; a Call, Words and a call, Parallel calls.

        T is the result of the first open call, L of the last, and V a result with a picture. X answers no call.
        B is a call that broke off. A small letter is a message with no text.
        """
        for given in letters:
            letter = given.upper()
            if letter in "SDU":
                role = {"S": "system", "D": "developer", "U": "user"}[letter]
                self.messages.append({"role": role, "content": self.word(role)})
            elif letter == "I":
                parts = [{"type": "text", "text": self.word("user")}, PICTURE]
                self.messages.append({"role": "user", "content": parts})
            elif letter in "ACWPB":
                self._turn(letter)
            else:
                self._result(letter)
            if given != letter:
                self.messages[-1]["content"] = ""
        return self.messages

    def _turn(self, letter):
        turn = {"role": "assistant", "content": self.word("said") if letter in "AW" else ""}
        if self.reasons:
            turn["reasoning_content"] = self.word("thought")
        for _ in range({"A": 0, "P": 2}.get(letter, 1)):
            number = next(self._numbers)
            arguments = json.dumps({"Zqkey0z": f"Zqvalue{number}z"})
            called = {"name": "Zqtool0z", "arguments": arguments[:-2] if letter == "B" else arguments}
            turn.setdefault("tool_calls", []).append({"id": f"id{number:07}", "type": "function", "function": called})
            self._open.append(number)
        self.messages.append(turn)

    def _result(self, letter):
        number = next(self._numbers) if letter == "X" else self._open.pop(-1 if letter == "L" else 0)
        text = f"Zqresult{number}z"
        content = [{"type": "text", "text": text}, PICTURE] if letter == "V" else text
        self.messages.append({"role": "tool", "tool_call_id": f"id{number:07}", "name": "Zqtool0z", "content": content})


# How each client opens, and the steps of its tool loop.
CLIENTS = {
    "Codex": ("DDUU", ["CT", "WT", "PTT", "PLT", "CDT", "CV", "CTD"]),
    "Claude Code": ("SUS", ["CTS", "WTS", "CTU", "WTUS", "PLTS", "CV", "CT"]),
    "opencode": ("SU", ["CT", "WT", "PTT", "PLT", "CTI"]),
}
# What a client leaves behind when it is interrupted, or cuts its history short.
MISHAPS = [
    "SUCU",
    "SUPL",
    "SUPLU",
    "SUXXUX",
    "SUAXAU",
    "SUCTX",
    "SUCCLT",
    "SUCAUT",
    "SAU",
    "S",
    "SUAAU",
    "SUCTU",
    "UCUT",
]
STEPS = ["S", "D", "U", "U", "U", "A", "A", "CT", "WT", "PTT", "BT", "a", "Ct", "u", "s", "X", "C", "PT"]


def histories(seed):
    """For each client, one or two questions with their tool loops; then mishaps, and any steps at all."""
    chance = random.Random(seed)
    for opening, steps in CLIENTS.values():
        loops = ["".join(chance.choices(steps, k=chance.randint(1, 3))) for _ in range(chance.randint(1, 2))]
        yield opening + "AU".join(loops)
    yield from MISHAPS
    for _ in range(4):
        yield "".join(chance.choices(STEPS, k=chance.randint(1, 6))) + chance.choice(["U", "CT"])


def words(value, kinds=""):
    return [word for word in WORD.findall(json.dumps(value)) if word.startswith(f"Zq{kinds}")]


class Judge:
    """Each method that is named for a property yields what breaks it."""

    def __init__(self, model, tokenizer, source):
        self.model, self.tokenizer, self.source = model, tokenizer, source
        self._prompts = {}

    def faults(self, seed):
        chance = random.Random(seed)
        for letters in histories(seed):
            reasons = chance.random() < 0.5
            messages = Agent(reasons).write(letters)
            try:
                found = [*self.texts_arrive(messages), *self.results_pair(messages)]
                if letters.isupper() and "B" not in letters:
                    found += self.is_transformers(messages)
            except unspool.UnspoolError as error:
                found = [str(error)]
            yield from (f"{letters}{' with reasoning' * reasons}: {fault}" for fault in found[:1])
        yield from self.tools_are_shown()
        yield from self.loop_is_kept()
        yield from self.quotes_are_kept()
        yield from self.text_stays_text(chance)

    def prompt(self, messages, tools=PLAIN_TOOLS, **variables):
        key = json.dumps([messages, tools, variables])
        if key not in self._prompts:
            ids = self.model.render(messages, tools, **variables)
            self._prompts[key] = CLOCK.sub("", self.model.vocabulary.decode(ids, False))
        return self._prompts[key]

    def texts_arrive(self, messages):
        for tools in (PLAIN_TOOLS, None):
            prompt = self.prompt(messages, tools)
            wanted = [word for word in words([messages, tools]) if not word.startswith("Zqthought")]
            # Some templates name a call only by its id.
            yield from (f"{word} is lost" for word in wanted if word not in prompt and (tools or word != "Zqtool0z"))

    def results_pair(self, messages):
        if not self._pairs(messages, self.prompt):
            yield "a result seems to answer another call"

    def _pairs(self, messages, render):
        """Results that do not name their calls must be in the calls' order, with none left out."""
        places = [index for index, message in enumerate(messages) if message["role"] == "tool"]
        prompt = render(messages)
        answered = {messages[place]["tool_call_id"] for place in places}
        for first, second in (calls for message in messages if len(calls := message.get("tool_calls", ())) == 2):
            is_gap = first["id"] not in answered and second["id"] in answered
            if is_gap and not self._names(prompt, second["id"]) and "[No result.]" not in prompt:
                return False
        runs = [list(run) for _, run in groupby(messages, lambda message: message["role"])]
        steps = [{call["id"] for turn in run for call in turn.get("tool_calls", ())} for run in runs]
        for first, second in pairwise(places):
            ids = messages[first]["tool_call_id"], messages[second]["tool_call_id"]
            is_step = second == first + 1 and any(set(ids) <= step for step in steps)
            if is_step and ids[0] > ids[1] and not any(self._names(prompt, id) for id in ids):
                results = [prompt.find(f"Zqresult{int(id[2:])}z") for id in ids]
                if results[0] < results[1]:
                    return False
        return True

    def _names(self, prompt, id):
        """Whether both a call and its result bear this id, or a number in its place."""
        return prompt.count(id) >= 2 or bool(re.search(r'"tool_call_id": "\d"', prompt))

    def is_transformers(self, messages):
        """Where the template loses nothing. It is given arguments and empty content in whichever form it takes."""
        if "image_url" in json.dumps(messages) or not self._is_complete(messages):
            return
        if next((each["role"] for each in messages if each["role"] not in ("system", "developer")), "") != "user":
            return  # some templates would print an assistant's greeting as the user's
        ours, references = self.prompt(messages), []
        for decodes, empty, developer in product((True, False), ("", None), ("developer", "system")):
            shaped = [_shaped(message, decodes, empty, developer) for message in messages]
            reference = self._reference(shaped)
            references.append(reference)
            if reference == ours:
                return
        if any(self._loses_nothing(messages, reference) for reference in references[:1]):
            yield "it is not transformers' prompt"

    def _is_complete(self, messages):
        """Whether each call's result follows it, and no other result does."""
        waiting = set()
        for message in messages:
            if message["role"] == "tool" and message["tool_call_id"] in waiting:
                waiting.remove(message["tool_call_id"])
            elif message["role"] == "tool" or waiting:
                return False
            else:
                waiting = {call["id"] for call in message.get("tool_calls", ())}
        return not waiting

    def _reference(self, messages):
        render = need("transformers.utils.chat_template_utils").render_jinja_template
        try:
            (text,), _ = render(
                [messages], PLAIN_TOOLS, None, self.source, add_generation_prompt=True, bos_token=BOS, eos_token=EOS
            )
        except Exception:
            return ""
        # Harmony's template writes a result as a JSON string, which its models have never seen.
        return re.sub(r'(?<=<\|message\|>)"(Zqresult\d+z)"', r"\1", CLOCK.sub("", text))

    def _loses_nothing(self, messages, prompt):
        spoken = [word for word in words(messages) if re.match("Zq(user|system|developer|result)", word)]
        in_order = all(prompt.find(first) < prompt.find(second) for first, second in pairwise(spoken))
        has_all = all(word in prompt for word in words([messages, PLAIN_TOOLS]))
        return has_all and in_order and self._pairs(messages, lambda messages: prompt)

    def tools_are_shown(self):
        for letters in ("U", "DDUCT"):
            prompt = self.prompt(Agent(False).write(letters), RICH_TOOLS)
            lost = [word for word in [*words(RICH_TOOLS), "86419", "86420", "86421"] if word not in prompt]
            yield from [f"{letters}: the tools lack {lost}"] if lost else []

    def loop_is_kept(self):
        """What the template keeps of a plain loop, it keeps with a reminder, a preamble or a picture in it."""
        plain = self._kept("SUCT", "CT")
        for step in ("CTS", "CTD", "CTU", "CTUS", "CTSU", "CDT", "WT", "WTS", "CV", "CTI", "PLTS"):
            lost = plain - self._kept("SU" + step, step)
            # A template that moves its tools to the user's last message loses nothing by it.
            if "reasoning" not in plain and re.search("[UI]", step):
                lost -= {"prefix"}
            yield from (f"SU{step}{step} loses the loop's {each}" for each in lost)

    def _kept(self, before, step):
        agent = Agent(reasons=True)
        earlier = self.prompt(agent.write(before), enable_thinking=True)
        cached = earlier[: max(found.end() for found in WORD.finditer(earlier) if "result" in found[0])]
        later = self.prompt(agent.write(step), enable_thinking=True)
        kept = {"prefix"} if later.startswith(cached) else set()
        return kept | ({"reasoning"} if all(word in later for word in words(agent.messages, "thought")) else set())

    def quotes_are_kept(self):
        for marker in dict.fromkeys(each.strip() for each in ("</think>", *self.model.format.markers[:4])):
            messages = Agent(False).write("UWTAU")
            for turn in (messages[1], messages[3]):
                turn["content"] += f" `{marker.strip()}` Zqafter0z"
            prompt = self.prompt(messages)
            if prompt.count("Zqafter0z") < 2 or any(word not in prompt for word in words(messages, "said")):
                yield f"an answer that quotes {marker!r} is cut"

    def text_stays_text(self, chance):
        """Whole spellings, and the parts of them that a template might complete, in every place of a request."""
        tokens = {id: token.content for id, token in self.tokenizer.get_added_tokens_decoder().items()}

        def control_tokens(texts):
            members = dict.fromkeys(texts, "x")
            schemas = {text: {"type": "string", "description": text, "enum": [text], text: "x"} for text in texts}
            tools = [function("Zqtool0z", " ".join(texts), properties=schemas, **members)]
            messages = Agent(True).write("SUWTSUAU")
            for message in messages:
                message["content"] += "".join(texts)
                message |= {"name": texts[0]} if message["role"] == "user" else {}
            messages[2]["reasoning_content"] += "".join(texts)
            messages[2]["tool_calls"][0]["function"]["arguments"] = json.dumps({**members, "Zqkey0z": members})
            documents = [{"title": text, "text": text} for text in texts]
            ids = self.model.render(messages, tools, documents=documents, model_identity="".join(texts))
            return [id for id in ids if id in tokens]

        spellings = chance.sample(sorted(tokens.values()), min(3, len(tokens)))
        cuts = (slice(None), slice(1, -1), slice(1, None), slice(2, -2), slice(2, -1), slice(None, -1))
        texts = sorted({spelling[cut] for spelling in spellings for cut in cuts} - {""})
        if control_tokens(texts) != control_tokens([f"Zq{index}" for index in range(len(texts))]):
            yield f"one of {texts} becomes a token"


def _shaped(message, decodes, empty, developer):
    shaped = {**message, "role": developer if message["role"] == "developer" else message["role"]}
    if "tool_calls" in message:
        calls = json.loads(json.dumps(message["tool_calls"]))
        for call in calls if decodes else ():
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        shaped |= {"tool_calls": calls, "content": message["content"] or empty}
    return shaped
