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
from typing import Any, NamedTuple, Self, cast

from unspool.cli import exact_json
from unspool.cli.console import tell
from unspool.errors import InputError

# Stands for bytes that are not text. No decoder gives a lone surrogate otherwise.
_UNDECODABLE = "\udcff"
codecs.register_error("unspool.undecodable", lambda error: (_UNDECODABLE, error.end))
_BLANK = " \t\n\ufeff"
_BETWEEN_ITEMS = re.compile(f"[{_BLANK},]*")
# A first line such as `[1, 2]` is a bad record, and not the start of an array of records.
_STARTS_DOCUMENT = re.compile(r"\[(.*\{|.*,\s*$|\s*\]?\s*$)|\{\s*$")
_BLOCK = 1 << 16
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


class Record(NamedTuple):
    """JSON text that is yet to be read, or a row. It is at `line` and, in an array, the `item`-th; both from 1."""

    source: str | dict[str, Any]
    line: int
    item: int | None = None

    def read(self, loads: Callable[[str], Any] = exact_json.loads_plainly) -> dict[str, Any]:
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
        self._file.close()

    def progress(self) -> tuple[int, int | None]:
        """How much has been read, of how much if that is known."""
        return self._rows or ((0, None) if self.live else (self._file.tell(), os.fstat(self._file.fileno()).st_size))

    def records(self, check: Callable[[Record], object]) -> Iterator[Record]:
        """Raises one error for the file if `check` finds that none of its first records is one."""
        one_at_a_time = self.live and self._file.peek().count(b"\n") == 1
        records, first = self._records(), []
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


def _json_records(source: io.BufferedReader) -> Iterator[Record]:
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
    start, find_end = item or 0, json.JSONDecoder(parse_int=str, parse_float=str).raw_decode
    while True:
        gap = _BETWEEN_ITEMS.match(text, start)
        start, line = (gap.end(), line + gap[0].count("\n")) if gap else (start, line)
        if item and text.startswith("]", start):
            return line, text[start + 1 :]
        try:
            end = find_end(text, start)[1]
        except (ValueError, RecursionError):
            if more := file.read(max(_BLOCK, len(text) - start)):
                text, start = text[start:] + more, 0
                continue
            yield from [Record("", line, item)] if item or start < len(text) else []
            return line, ""
        yield Record(text[start:end], line, item)
        start, line, item = end, line + text.count("\n", start, end), item and item + 1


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
