"""Between OpenVINO GenAI's arguments and dicts, and our formats and calls."""

import json
import sys
from decimal import Decimal
from typing import Any

from unspool.formats.format import Format, ReasoningSyntax


def reasoning_format(expect_open_tag: bool, open_tag: str, close_tag: str) -> Format:
    return Format(reasoning=ReasoningSyntax(open_tag, close_tag, starts_open=not expect_open_tag))


def load_arguments(text: str) -> Any:
    return json.loads(text, parse_int=_integer)


def _integer(digits: str) -> int | Decimal:
    """Python refuses to read a very long integer, but no model output may raise."""
    limit = sys.get_int_max_str_digits()
    return Decimal(digits) if 0 < limit < len(digits) else int(digits)
