"""The examples in the docs hold, and their links lead somewhere."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]


def python_in(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL))


@pytest.mark.parametrize(
    "page",
    [
        "docs/library.md",
        "docs/grammars.md",
        "docs/prompts.md",
        "docs/conversations.md",
        "docs/episodes.md",
        "docs/protocols.md",
        "docs/custom-formats.md",
        "docs/derivation.md",
        "docs/postprocessor.md",
        "docs/tokenizers.md",
        "docs/integrations/streamers.md",
    ],
)
def test_the_examples_hold(page):
    code = python_in(page)
    assert "assert " in code
    exec(code, {})


def test_the_servers_example_makes_an_app():
    names = {}
    exec(python_in("docs/server.md"), names)
    assert callable(names["app"])


def test_the_readme_prints_what_the_model_did(capsys, monkeypatch):
    monkeypatch.chdir(ROOT)
    exec(python_in("README.md"), {})
    assert 'model: now({}), weather({"city": "São Paulo", "unit": "F"})\n' in capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_table_of_formats_is_the_catalog():
    page = runpy.run_path(str(ROOT / "docs/list_formats.py"))["page"]()
    assert (ROOT / "docs/formats.md").read_text("utf-8") == page, "run python docs/list_formats.py"
