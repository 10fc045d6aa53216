"""The pages of the manual, as a Markdown renderer reads them."""

from functools import cache
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [path.relative_to(ROOT).as_posix() for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])]


@cache
def tokens_of(page):
    return MarkdownIt().enable("table").parse((ROOT / page).read_text("utf-8"))


def blocks_in(page):
    """Each block of code, with its language. That of an indented block is empty."""
    return [(token.info, token.content) for token in tokens_of(page) if token.type in ("fence", "code_block")]


def python_in(page):
    """A page's Python examples as one program, since each may use what those before it define."""
    return "\n".join(code for language, code in blocks_in(page) if language == "python")
