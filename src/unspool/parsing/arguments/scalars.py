"""Numbers, booleans and null. Numbers keep their digits: they are rewritten as text, never as floats."""

import re
from typing import Final

from unspool.parsing.characters import is_hex_digit, is_letter
from unspool.parsing.scanner import Reading, Scanner
from unspool.parsing.schema import BOOLEAN, FRACTION, INTEGER, NULL

_KEYWORDS: Final = {"true": "true", "false": "false", "null": "null", "True": "true", "False": "false", "None": "null"}
_LONGEST_KEYWORD: Final = 5

_JSON_NUMBER: Final = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
_WHOLE_NUMBER: Final = re.compile(r"-?[0-9]+(?:\.0+)?(?:[eE]\+?[0-9]+)?")
_DIGITS: Final = r"[0-9]+(?:_[0-9]+)*"
_PYTHON_NUMBER: Final = re.compile(rf"(?:\+|(-))?({_DIGITS})?(\.(?:{_DIGITS})?)?([eE][+-]?{_DIGITS})?")
_PYTHON_RADIX: Final = re.compile(r"[+-]?0(?:[xX][0-9a-fA-F]{1,64}|[oO][0-7]{1,64}|[bB][01]{1,64})")


def read_scalar(scanner: Scanner) -> Reading[str]:
    """Take the word at the cursor, as far as it could be a number or a keyword."""
    start = scanner.offset()
    keyword = is_letter(scanner.peek())
    while True:
        while scanner.waiting():
            yield
        char = scanner.peek()
        if keyword:
            if not is_letter(char) or scanner.offset() - start > _LONGEST_KEYWORD:
                break
        elif not is_hex_digit(char) and (char < 0 or chr(char) not in "+-._xXoO"):
            break
        scanner.skip()
    return scanner.slice(start, scanner.offset())


def type_of(literal: str) -> int:
    """The schema's types for a scalar in JSON."""
    if literal[0] == "n":
        return NULL
    if literal[0] in "tf":
        return BOOLEAN
    if _WHOLE_NUMBER.fullmatch(literal):
        return INTEGER | FRACTION
    return FRACTION


def scalar_as_json(word: str, python: bool) -> str:
    """Write a word as JSON. Return "" if it is no JSON scalar, nor (with `python`) a Python one."""
    keyword = _KEYWORDS.get(word)
    if keyword is not None and (python or keyword == word):
        return keyword
    if _JSON_NUMBER.fullmatch(word):
        return word
    if python:
        return _python_number_as_json(word)
    return ""


def _python_number_as_json(word: str) -> str:
    if _PYTHON_RADIX.fullmatch(word):
        return str(int(word, 0))
    number = _PYTHON_NUMBER.fullmatch(word)
    if number is None:
        return ""
    sign, whole, fraction, exponent = [part.replace("_", "") for part in number.groups("")]
    if not whole and len(fraction) < 2:
        return ""
    if not fraction and not exponent and whole[0] == "0" and len(whole) > 1:
        return ""  # 007 is a name, not a number
    whole = whole.lstrip("0") or "0"
    if fraction == ".":
        fraction = ".0"
    return sign + whole + fraction + exponent
