"""The manual's examples run, its commands exist, and its links lead somewhere."""

import json
import re
import runpy
import shlex
from urllib.parse import urlsplit

import openai
import pytest
from typer.main import get_command

import unspool
from tests.support.cli import run
from tests.support.manual import PAGES, ROOT, blocks_in, python_in, tokens_of
from tests.support.serving import fetch, serving
from tests.support.vocabularies import GRANITE
from unspool.cli.app import app
from unspool.openai import BackendOutput
from unspool.server import create_app

# The pages whose examples need a server, a model or a check of their own, and the file that tests each.
# The examples of every other page are run as they stand.
TESTED_APART = {
    "README.md": "tests/test_docs.py",
    "docs/guides/serving.md": "tests/test_docs.py",
    "docs/guides/rl.md": "tests/test_docs.py",
    "docs/guides/your-server.md": "tests/test_docs.py",
    "docs/images.md": "tests/engines/test_real_images.py",
    "docs/integrations/openvino.md": "tests/streamers/test_openvino.py",
    "docs/integrations/transformers.md": "tests/streamers/test_transformers.py",
}
ADDRESS = "http://127.0.0.1:8000"


@pytest.fixture(scope="module")
def granite():
    return unspool.load(GRANITE)


@pytest.fixture(autouse=True)
def in_a_clone(monkeypatch, granite):
    """Examples run in the root of a clone. They share one Granite, which takes most of their time to load."""
    monkeypatch.chdir(ROOT)
    load = unspool.load

    def load_once(source, *arguments, **keywords):
        if source == GRANITE and not arguments and not keywords:
            return granite
        return load(source, *arguments, **keywords)

    monkeypatch.setattr(unspool, "load", load_once)


@pytest.fixture(scope="module")
def server(granite):
    """The URL of a server whose engine always calls `weather` for Oslo."""

    class Engine:
        async def generate(self, prompt, sampling, index):
            ids = [100270, 198, 5018, 609, 794, 330, 15561, 498, 330, 16774, 794]
            ids += [5324, 9103, 794, 330, 29967, 385, 96742, 100271, 100257]
            logprobs = None if sampling.logprobs is None else [-0.5] * len(ids)
            yield BackendOutput(index, ids, logprobs, finish_reason="stop")

        async def context_length(self):
            return 4096

        async def check_health(self):
            pass

        async def aclose(self):
            pass

    with serving(create_app(granite, Engine(), name=["local", "*"], episodes=True)) as url:
        yield url


def executed(code):
    names = {}
    exec(code, names)
    return names


def commands_in(page, program):
    """The arguments of each command in the page that runs this program."""
    script = "\n".join(code for language, code in blocks_in(page) if language in ("sh", ""))
    starts = rf"(?:^|&& )(?:\w+=\S+ )*(?:\.venv/bin/)?{program} "
    lines = re.findall(rf"{starts}((?:[^'\n]|'[^']*')*)", script.replace("\\\n", " "), re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def curl_in(page, url):
    """The status and the text of the reply to the page's one `curl`."""
    ((address, _, body),) = commands_in(page, "curl")
    return fetch(address.replace(ADDRESS, url), body.encode())


def printed_in(page):
    (text,) = [code for language, code in blocks_in(page) if language == "text"]
    return text


@pytest.mark.parametrize("page", [page for page in PAGES if python_in(page) and page not in TESTED_APART])
def test_the_examples_hold(page):
    assert "assert " in python_in(page)
    executed(python_in(page))


@pytest.mark.parametrize("page", PAGES)
def test_no_example_escapes_the_tests(page):
    if page in TESTED_APART:
        assert f'python_in("{page}")' in (ROOT / TESTED_APART[page]).read_text("utf-8")
    for language, code in blocks_in(page):
        assert language in ("python", "sh", "text", "json", "toml", "js", "nginx", "")
        if language in ("text", ""):
            assert not re.search(r"^(>>>|import|from|assert|\w+ = [\w.]+\()|\bunspool\.\w+\(", code, re.MULTILINE)


def test_the_readme_prints_what_the_model_did(capsys):
    executed(python_in("README.md"))
    assert 'model: now({}), weather({"city": "São Paulo", "unit": "F"})\n' in capsys.readouterr().out


def test_the_operators_guide_prints_what_it_shows(server, capsys):
    executed(python_in("docs/guides/serving.md").replace(ADDRESS, server))["client"].close()
    assert capsys.readouterr().out == printed_in("docs/guides/serving.md")


def test_the_ollama_guides_request_gets_a_call(server):
    (block,) = json.loads(curl_in("docs/guides/ollama.md", server)[1])["content"]
    assert (block["type"], block["input"]) == ("tool_use", {"city": "Oslo"})


def test_the_rl_guide_gets_both_turns_in_one_sequence(server):
    names = executed(python_in("docs/guides/rl.md").replace(ADDRESS, server))
    names["agent"].close()
    assert sum(names["sequence"]["loss_mask"]) == 40
    assert fetch(names["episode"])[0] == 404


def test_the_rl_guide_shows_the_summary_that_is_printed():
    arguments = commands_in("docs/guides/rl.md", "unspool")[0]
    summary = run(*arguments[: arguments.index(">")]).err
    assert summary.startswith(printed_in("docs/guides/rl.md").removesuffix("...\n"))


def test_the_guides_own_server_satisfies_the_openai_client():
    with (
        serving(executed(python_in("docs/guides/your-server.md"))["app"]) as url,
        openai.OpenAI(base_url=f"{url}/v1", api_key="-") as client,
    ):
        stream = curl_in("docs/guides/your-server.md", url)[1]
        assert '"now"' in stream and '"finish_reason":"tool_calls"' in stream and stream.endswith("[DONE]\n\n")

        tools = [{"type": "function", "function": {"name": "now"}}]
        request = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "tools": tools}
        choice = client.chat.completions.create(**request).choices[0]
        assert [call.function.name for call in choice.message.tool_calls] == ["now"]
        assert "problems" not in choice.model_extra
        with pytest.raises(openai.BadRequestError, match="stop"):
            client.chat.completions.create(**request, stream=True, stop=3)


def test_every_command_has_the_flags_that_the_manual_gives_it():
    commands = get_command(app).commands
    used = {
        (name, word)
        for page in PAGES
        for name, *words in commands_in(page, "unspool")
        for word in words
        if word.startswith("--")
    }
    known = {(name, flag) for name, command in commands.items() for each in command.params for flag in each.opts}
    assert ("serve", "--engine-url") in used
    assert used <= known


def anchors_of(page):
    """The anchors that GitHub gives the page's headings."""
    tokens = tokens_of(page)
    titles = [tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def links_in(page):
    """The file and the anchor of each link within the project."""
    for token in tokens_of(page):
        for child in token.children or ():
            target = urlsplit(child.attrs.get("href") or child.attrs.get("src") or "")
            if not target.scheme and (target.path or target.fragment):
                path = ((ROOT / page).parent / target.path).resolve() if target.path else ROOT / page
                yield path.relative_to(ROOT).as_posix(), target.fragment


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    assert [path for path, _ in links_in(page) if not (ROOT / path).exists()] == []
    assert [(path, anchor) for path, anchor in links_in(page) if anchor and anchor not in anchors_of(path)] == []


def test_the_readme_links_to_every_page():
    linked = {path for path, _ in links_in("README.md")}
    assert {page for page in PAGES if page.startswith("docs/")} <= linked


def test_the_readmes_comparison_is_the_measured_one():
    (totals,) = re.findall(r"\| \*\*These 418\*\* (.*)", (ROOT / "docs/plugins.md").read_text("utf-8"))
    by_token, every_cut, ours = re.findall(r"(\d+)\*\*", totals)
    shown = re.findall(r"\| Failures.* \| (\d+) \| (\d+) \|", (ROOT / "README.md").read_text("utf-8"))
    assert shown == [(by_token, ours), (every_cut, ours)]


def test_the_changelog_is_of_this_version():
    assert f"\n## {unspool.__version__}" in (ROOT / "CHANGELOG.md").read_text("utf-8")


def test_the_table_of_formats_is_the_catalog():
    page = runpy.run_path(str(ROOT / "docs/list_formats.py"))["page"]()
    assert (ROOT / "docs/formats.md").read_text("utf-8") == page, "run python docs/list_formats.py"
