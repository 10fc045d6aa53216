"""The script that stands in for a model, and the folder through which a test and an engine's process share it.

Both sides import this, each in its own environment, so it needs only the standard library.
"""

import json
import os
import signal
import time
from pathlib import Path

VARIABLE = "ENGINE_STAGE"

# Besides ids, a script may hold these:
AGAIN = "again"  # it starts over, and so never ends
KILL = "kill"  # the process that runs the model gets SIGKILL
RAISE = "raise"  # the model raises an exception

# Every position has these alternatives, and the chosen token is less likely than both.
ALTERNATIVES = [(65, -0.25), (64, -0.5)]
LOGPROB = -3.0
# An embedding, which is not of unit length.
VECTOR = [3.0, 0.0, 4.0]


class Stage:
    """A test sets the script of the requests to come, and reads what became of them."""

    def __init__(self, folder=None):
        self.folder = Path(folder or os.environ[VARIABLE])
        self._script, self._events = self.folder / "script.json", self.folder / "events.jsonl"

    def set(self, steps, pause=0.0):
        """`pause` is the seconds that the model takes for each step. Earlier requests are forgotten."""
        draft = self._script.with_suffix(".draft")
        draft.write_text(json.dumps({"steps": steps, "pause": pause}))
        draft.replace(self._script)
        self._events.write_text("")

    @property
    def requests(self):
        """Each one's `prompt`, `lora`, salt, priority and sampling parameters, as they reached the model.

        SGLang's health check is a generation too, which a router or a look at our `/metrics` sets off at any time.
        """
        return [event for event in self._read() if "prompt" in event and not event["id"].startswith("HEALTH_CHECK")]

    @property
    def running(self):
        """How many of them the engine has not ended."""
        return len({each["id"] for each in self.requests} - {each.get("ended") for each in self._read()})

    def begin(self, name, end_id, **request):
        self._note(id=name, **request)
        return Player(end_id, **json.loads(self._script.read_text()))

    def end(self, name):
        self._note(ended=name)

    def _note(self, **event):
        with self._events.open("a") as file:
            file.write(json.dumps(event, default=_plain) + "\n")

    def _read(self):
        return [json.loads(line) for line in self._events.read_text().split("\n")[:-1]]


class Player:
    """One request's way through the script."""

    def __init__(self, end_id, steps, pause):
        self.pause = pause
        self._end_id = end_id
        self._steps = steps
        self._position = 0

    def next(self, mask=None):
        """The next id of the script that a grammar's bitmask allows. Past its end, the model tries to end its turn."""

        def allowed(token):
            return mask is None or mask[token // 32] >> token % 32 & 1

        while self._position < len(self._steps):
            step = self._steps[self._position]
            self._position = 0 if step == AGAIN else self._position + 1
            if step == KILL:
                os.kill(os.getpid(), signal.SIGKILL)
            elif step == RAISE:
                raise RuntimeError("The script says to fail.")
            elif step != AGAIN and allowed(step):
                return step
        return self._end_id if allowed(self._end_id) else next(filter(allowed, range(32 * len(mask))))


def _plain(value):
    """What stands for a value of an engine's own type in the JSON."""
    return sorted(value) if isinstance(value, set | frozenset) else str(value)


def take_a_step(players):
    if pause := max((player.pause for player in players), default=0):
        time.sleep(pause)
