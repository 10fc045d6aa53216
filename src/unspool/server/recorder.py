"""`--record`: each generation as a line of JSON, which `unspool trace` and `unspool parse` read."""

import os
import stat
from datetime import UTC, datetime

from unspool.errors import InputError
from unspool.message import Message
from unspool.model import Model, renderer_of
from unspool.plan import Plan
from unspool.protocols.choices import Choice
from unspool.protocols.sse import compact
from unspool.server.log import logger
from unspool.server.observation import Observation, finish_reason_of

VERSION = 1

_OWNER_ONLY = 0o600
_FLAGS = os.O_WRONLY | os.O_APPEND | os.O_CREAT | getattr(os, "O_BINARY", 0)


class Recorder:
    """Appends to a file that only its owner can read.

    A line is one write, so that workers can share the file. It is opened each time, so it can be moved or removed.
    """

    def __init__(self, path: str | os.PathLike[str], model: Model) -> None:
        self._renderer = renderer_of(model)
        self._path = os.path.abspath(os.path.expanduser(path))
        try:
            self._append(b"")
            self._is_in_line = self._ends_in_line()
        except OSError as error:
            raise InputError(f"Cannot record to {path}: {error.strerror}.") from None

    def write(self, observation: Observation, plan: Plan, choice: Choice, message: Message | None) -> None:
        """Add a generation. One that was cut off has no message."""
        record = {
            "version": VERSION,
            "request_id": observation.id,
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "endpoint": observation.endpoint,
            "index": choice.index,
            "finish_reason": finish_reason_of(message),
            **self._output(choice),
            "tools": [
                {"type": "function", "function": {"name": name, "parameters": parameters}}
                for name, parameters in plan.options.tools.parameters.items()
            ],
            "prompt_token_ids": list(plan.prompt),
        }
        self._write_line(compact(record) + b"\n", observation.id)

    def _output(self, choice: Choice) -> dict[str, object]:
        assert choice.output is not None
        if (text := choice.output.only_text()) is not None:
            return {"text": text}
        return {"token_ids": choice.output.to_list(lambda text: self._renderer.ids(self._renderer.guard(text)))}

    def _write_line(self, line: bytes, request_id: str) -> None:
        """A full disk does not cost the client its answer."""
        if self._is_in_line:
            line = b"\n" + line
        try:
            self._is_in_line = self._append(line) < len(line)
            cause = "Only a part of it could be written" if self._is_in_line else None
        except OSError as error:
            cause = error.strerror
        if cause:
            logger.warning("request=%s The generation was not recorded. %s.", request_id, cause)

    def _append(self, data: bytes) -> int:
        descriptor = os.open(self._path, _FLAGS, _OWNER_ONLY)
        try:
            mode = os.fstat(descriptor).st_mode
            if stat.S_ISREG(mode) and mode & 0o077:  # it was there before, or a log rotator has made it
                os.chmod(self._path, _OWNER_ONLY)
            return os.write(descriptor, data)
        finally:
            os.close(descriptor)

    def _ends_in_line(self) -> bool:
        """Whether the file's last line lacks its end, as after a crash."""
        if not os.path.getsize(self._path):
            return False
        with open(self._path, "rb") as file:
            file.seek(-1, os.SEEK_END)
            return file.read() != b"\n"
