"""A file as a row of records: JSON in its several layouts, gzipped or not, or Parquet."""

import codecs
import gzip
import io
import json
import os
import re
import sys
import zlib
from collections.abc import Callable, Generator, Iterator
from itertools import chain, islice
from typing import Any, Self, cast

import msgspec

from unspool.cli import exact_json
from unspool.cli.console import tell
from unspool.errors import InputError

Fields = dict[str, Any]

# Stands for bytes that are not text. No decoder gives a lone surrogate otherwise.
_UNDECODABLE = "\udcff"
codecs.register_error("unspool.undecodable", lambda error: (_UNDECODABLE, error.end))
_BLANK = " \t\n\ufeff"
_BETWEEN_ITEMS = re.compile(f"[{_BLANK},]*")
# A first line such as `[1, 2]` is a bad record, and not the start of an array of records.
_STARTS_DOCUMENT = re.compile(r"\[(.*\{|.*,\s*$|\s*\]?\s*$)|\{\s*$")
_BLOCK = 1 << 16
_find_escape = re.compile(r"\\u").search  # three times as quick as `in`
_decode_raw = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
# If none of this many records at its start can be read, the file is at fault and not they.
_PATIENCE = 1000
_OTHER_FILES = {
    b"PK\x03\x04": "a zip archive, as torch.save, NumPy and spreadsheets write",
    b"\x80\x04\x95": "a pickle",
    b"\x80\x05\x95": "a pickle",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh9": "compressed with bzip2",
    b"ARROW1": "an Arrow file",
    b"\xff\xff\xff\xff": "an Arrow stream",
    b"version https://git-lfs": "a Git LFS pointer",
}


class NotARecord(InputError):
    """A fault that a whole file may have, unlike a wrong value in one field. `hint` is for the file."""

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message)
        self.hint = hint


class Record(msgspec.Struct, frozen=True):
    """JSON text that is yet to be read, or a row. It is at `line` and, in an array, the `item`-th; both from 1.

    It names its `file` if there are several.
    """

    source: str | Fields
    line: int
    item: int | None = None
    file: str | None = None

    def read_raw(self) -> dict[str, msgspec.Raw] | None:
        """Each value's JSON text. None if the record is no object, or needs `read`, as for NaN or an error."""
        if not isinstance(self.source, str):
            return None
        try:
            raw = _decode_raw(self.source)
            if _find_escape(self.source):
                return {key: exact_json.unescaped(value) for key, value in raw.items()}
        except ValueError:
            return None
        return raw

    def read(self, loads: Callable[[str], Any] = exact_json.loads_plainly) -> Fields:
        """The record's fields."""
        text = self.source
        if not isinstance(text, str):
            return text
        if not text:
            raise InputError("the JSON is broken or cut short here, so nothing after it was read")
        if _UNDECODABLE in text:
            raise NotARecord("the record has bytes that are not text; save the file as UTF-8")
        try:
            fields = loads(text)
        except json.JSONDecodeError as error:
            cause = error.msg.removesuffix(" at")
            raise NotARecord(f"not valid JSON: {cause} at character {error.pos + 1} of the record") from None
        except ValueError:
            raise InputError(f"a number has over {sys.get_int_max_str_digits()} digits; write it as a string") from None
        except RecursionError:
            raise InputError("the record is nested too deeply") from None
        if isinstance(fields, list) and fields and all(isinstance(each, dict) for each in fields):
            return {"outputs": fields}  # SGLang and llama.cpp answer so for several samples
        if not isinstance(fields, dict):
            raise NotARecord(f'a record must be an object such as {{"token_ids": [1, 2]}}, not {text[:40]}')
        return fields


class RecordFile:
    """A file, or standard input for `-`. It is `live` if whoever writes it may be waiting for each answer."""

    def __init__(self, name: str) -> None:
        self.name = "standard input" if name == "-" else name
        self._file = _open(name)
        self._rows: tuple[int, int] | None = None
        self.live = not self._file.seekable()
        self.is_terminal = self._file.isatty()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._file.close()

    def progress(self) -> tuple[int, int | None]:
        """How much has been read, of how much if that is known."""
        if self._rows:
            return self._rows
        if self.live:
            return 0, None
        return self._file.tell(), os.fstat(self._file.fileno()).st_size

    def records(self, check: Callable[[Record], object]) -> Iterator[Record]:
        """The records. If `check` finds that none of the first is one, the file gets a single error instead."""
        one_at_a_time = self.live and self._file.peek().count(b"\n") == 1
        records = self._records()
        first: list[Record] = []
        faults: list[str] = []
        for record in islice(records, 0 if one_at_a_time else _PATIENCE):
            first.append(record)
            try:
                check(record)
            except NotARecord as error:
                faults.append(f"Line {record.line}: {error}{error.hint}")
                continue
            except InputError:
                pass
            break
        if len(faults) == len(first) > 1:
            raise InputError(f"Cannot read {self.name} as records of JSON or Parquet. {faults[0]}")
        yield from first
        yield from records

    def _records(self) -> Iterator[Record]:
        source = self._file
        try:
            if source.peek().startswith(b"\x1f\x8b"):
                source = cast(io.BufferedReader, gzip.GzipFile(fileobj=source))
            start = source.peek(64)
            for magic, kind in _OTHER_FILES.items():
                if start.startswith(magic):
                    raise InputError(f"Cannot read {self.name}: it is {kind}. Give JSON Lines, gzip or Parquet.")
            yield from self._parquet(source) if start.startswith(b"PAR1") else _json_records(source)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise InputError(f"Cannot read the rest of {self.name}: the gzip data is damaged ({error}).") from None

    def _parquet(self, source: io.BufferedReader) -> Iterator[Record]:
        try:
            from pyarrow import ArrowException, parquet
        except ModuleNotFoundError:
            raise InputError(f"Reading {self.name} needs pyarrow: pip install '.[parquet]' in a clone.") from None
        if self.live or source is not self._file:
            raise InputError("Parquet is read from its end, so give the file itself, and not a pipe or gzip.")
        try:
            table = parquet.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False)
            rows = (row for batch in table.iter_batches(256, use_threads=False) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                self._rows = number, table.metadata.num_rows
                yield Record(row, number)
        except (ArrowException, OSError, ValueError) as error:
            raise InputError(f"Cannot read {self.name} as Parquet: {' '.join(str(error).split())}") from None


class RecordFiles:
    """Several files, one after another. One that cannot be read is told of and counted, and the rest still are."""

    def __init__(self, names: list[str]) -> None:
        self._names = names
        self._current = RecordFile(names[0])
        self._number = 0
        for name in names[1:]:  # they are opened in turn, as there may be thousands
            if name != "-" and not os.path.exists(name):
                self._current.close()
                raise InputError(f"Cannot read {name}: No such file or directory")
        self.live = self._current.live
        self.is_terminal = self._current.is_terminal
        self.unreadable = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._current.close()

    def progress(self) -> tuple[int, int | None]:
        """How much has been read, of how much if that is known: as a `RecordFile` tells it, or in files."""
        return self._current.progress() if len(self._names) == 1 else (self._number, len(self._names))

    def records(self, check: Callable[[Record], object]) -> Iterator[Record]:
        if len(self._names) == 1:
            return self._current.records(check)
        return self._records_of_all(check)

    def _records_of_all(self, check: Callable[[Record], object]) -> Iterator[Record]:
        for number, name in enumerate(self._names):
            self._number = number
            try:
                if number:
                    self._current.close()
                    self._current = RecordFile(name)
                yield from (msgspec.structs.replace(record, file=name) for record in self._current.records(check))
            except InputError as error:
                tell(f"error: {error}")
                self.unreadable += 1


def _json_records(source: io.BufferedReader) -> Iterator[Record]:
    """The records of JSON Lines, which may start with an array or with objects that span lines."""
    file = io.TextIOWrapper(source, json.detect_encoding(source.peek(4)[:4]), "unspool.undecodable")
    line = 1
    while (text := file.readline(_BLOCK)) and not text.strip(_BLANK):
        line += text.endswith("\n")
    if _STARTS_DOCUMENT.match(text := text.lstrip(_BLANK)):
        line, text = yield from _items(file, text, line)
    first = io.StringIO(text if text.endswith("\n") else text + file.readline())
    for number, each in enumerate(chain(first, file), line):
        if each := each.strip(_BLANK):
            yield Record(each, number)
    file.detach()  # or it would close the source


def _items(file: io.TextIOWrapper, text: str, line: int) -> Generator[Record, None, tuple[int, str]]:
    """The values of an array, or objects that span lines, up to the first fault. Returns what follows the array."""
    item = 1 if text[0] == "[" else None
    start = 1 if item else 0
    find_end = json.JSONDecoder(parse_int=str, parse_float=str).raw_decode
    while True:
        gap = _BETWEEN_ITEMS.match(text, start)
        if gap:
            start = gap.end()
            line += gap[0].count("\n")
        if item and text.startswith("]", start):
            return line, text[start + 1 :]
        try:
            end = find_end(text, start)[1]
        except (ValueError, RecursionError):
            if more := file.read(max(_BLOCK, len(text) - start)):
                text, start = text[start:] + more, 0
                continue
            if item or start < len(text):
                yield Record("", line, item)
            return line, ""
        yield Record(text[start:end], line, item)
        line += text.count("\n", start, end)
        start = end
        if item:
            item += 1


def _open(name: str) -> io.BufferedReader:
    if name == "-":
        if sys.stdin is None:
            raise InputError("Standard input is closed. Give a FILE.")
        if sys.stdin.isatty():
            tell('Type one record a line, such as {"text": "Hello"}, and end with Ctrl-D. Or give a FILE.')
        return cast(io.BufferedReader, sys.stdin.buffer)
    try:
        return io.BufferedReader(io.FileIO(name), _BLOCK)
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror}") from None
