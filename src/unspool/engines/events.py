"""One generation over HTTP: from the bytes of its server-sent events to outputs for its receiver."""

from collections.abc import Callable
from typing import Any, Protocol, final

import msgspec

from unspool.backend import BackendOutput
from unspool.engines.errors import UNREADABLE, as_ours, ended_early, engine_error, error_in
from unspool.engines.http import Transfer
from unspool.engines.interface import Receiver
from unspool.errors import UnspoolError


class FrameReader(Protocol):
    """Reads one generation's frames, which are in an engine's own form."""

    decoder: msgspec.json.Decoder[Any]

    def read(self, frames: list[Any], is_over: bool) -> list[BackendOutput]:
        """Make as few outputs as possible of frames that came together, since each costs a write to the client.

        `is_over` says that no more will come.
        """


@final
class EventStream:
    """The listener to a generation's transfer, and its `Flow`. `refusal` makes the error for any status but 200."""

    transfer: Transfer

    def __init__(self, reader: FrameReader, refusal: Callable[[int, bytes], UnspoolError], receiver: Receiver) -> None:
        self._decode = reader.decoder.decode
        self._read_frames = reader.read
        self._refusal = refusal
        self._receiver: Receiver | None = receiver
        self._unfinished_line = b""

    def read(self, data: bytes) -> None:
        data = self._unfinished_line + data
        fault = None
        try:
            frames = self._decode_one(data)
            if frames:
                self._unfinished_line = b""
            else:
                *lines, self._unfinished_line = data.split(b"\n")
                frames, fault = self._decode_lines(lines)
        except UNREADABLE as error:
            frames, fault = [], as_ours(error)
        self._hand_on(frames, fault)

    def end(self, status: int, body: bytes) -> None:
        if self._receiver is None:
            return
        if status == 200:
            self._hand_on([], ended_early())
        else:
            self._hand_on([], self._refusal(status, body))

    def fail(self, error: Exception) -> None:
        if receiver := self._receiver:
            self.close()
            receiver.fail(error)

    def pause(self) -> None:
        self.transfer.pause()

    def resume(self) -> None:
        self.transfer.resume()

    def close(self) -> None:
        self._receiver = None
        self.transfer.cancel()

    def _decode_one(self, data: bytes) -> list[Any]:
        """The frame, if the data is exactly one, as nearly every read is."""
        if data.find(b"\n", 0, -4) >= 0:
            return []
        try:
            return [self._decode(data.removeprefix(b"data:"))]
        except msgspec.DecodeError:
            return []

    def _decode_lines(self, lines: list[bytes]) -> tuple[list[Any], UnspoolError | None]:
        """The frames up to the first that is no output, and what that one means if the generation is still open."""
        frames: list[Any] = []
        for line in lines:
            if not line.startswith((b"data:", b"{")):  # Ollama's lines are bare JSON
                continue
            data = line.removeprefix(b"data:")
            if data.strip() == b"[DONE]":
                return frames, ended_early()
            try:
                frames.append(self._decode(data))
            except msgspec.DecodeError:
                return frames, engine_error(*error_in(data))
        return frames, None

    def _hand_on(self, frames: list[Any], fault: Exception | None) -> None:
        """Give the receiver the frames' outputs, and then the fault, unless the generation has ended before it."""
        try:
            for output in self._read_frames(frames, fault is not None):
                receiver = self._receiver
                if receiver is None:
                    return
                logprobs = output.logprobs
                if isinstance(logprobs, list) and output.text is None and len(logprobs) != len(output.token_ids):
                    raise engine_error(None, "Its logprobs do not match its tokens.")
                if output.finish_reason is not None:
                    self._receiver = None
                    self.transfer.release()
                receiver.receive(output)
        except (UnspoolError, *UNREADABLE) as error:
            fault = as_ours(error)
        if fault:
            self.fail(fault)
