"""What the entry points do to a host, which here is a few lines. tests/engines has the real ones."""

import subprocess
import sys

import pytest

REGISTRY = """
class {}:
    lazy = {{}}

    @classmethod
    def register_lazy_module(cls, name, module, attribute):
        cls.lazy[name] = module
"""
VLLM = {
    "vllm/__init__.py": "__version__ = '9.0'",
    "vllm/tool_parsers/abstract_tool_parser.py": REGISTRY.format("ToolParserManager"),
    "vllm/reasoning/abs_reasoning_parsers.py": REGISTRY.format("ReasoningParserManager"),
    "vllm/parser/parser_manager.py": "class ParserManager:\n    get_parser = classmethod(lambda cls, *a, **k: (a, k))",
}
REGISTER = "import sys; from unspool.plugins.entry_points import *; register_in_vllm(); register_in_vllm()\n"
IMPORT = """
from vllm.tool_parsers.abstract_tool_parser import *
from vllm.reasoning.abs_reasoning_parsers import *
from vllm.parser.parser_manager import *
"""


def run(folder, files, code, *flags):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    code = f"import sys; sys.path.insert(0, {str(folder)!r})\n{code}"
    return subprocess.run([sys.executable, "-c", code, *flags], capture_output=True, text=True)


@pytest.mark.parametrize("code", [REGISTER + IMPORT, IMPORT + REGISTER], ids=["before", "after"])
def test_the_names_are_offered_whenever_the_registries_are_imported(tmp_path, code):
    code += """
assert list(ToolParserManager.lazy) == list(ReasoningParserManager.lazy) == ["unspool"]
assert ParserManager.get_parser("hermes", new=1) == (("hermes",), {"new": 1})
"""
    result = run(tmp_path, VLLM, code)
    assert (result.returncode, result.stderr) == (0, "")


def test_registering_imports_nothing_of_the_host_and_next_to_nothing_of_ours(tmp_path):
    code = (
        REGISTER + "register_in_sglang(); print(*sorted(m for m in sys.modules if m.startswith(('vllm', 'unspool'))))"
    )
    modules = run(tmp_path, VLLM, code, "--tool-call-parser", "hermes", "unspool").stdout.split()
    assert modules == ["unspool", "unspool.plugins", "unspool.plugins.entry_points", "unspool.plugins.hosts"]


def test_a_host_whose_registries_have_moved_hears_nothing_unless_it_asks(tmp_path):
    result = run(tmp_path, dict.fromkeys(VLLM, ""), REGISTER + IMPORT, "--config", "missing.yaml")
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


@pytest.mark.parametrize(
    "flags",
    [["--tool-call-parser", "unspool"], ["--reasoning_parser=unspool"], ["--config", "{}/serve.yaml"]],
    ids=["flag", "other spelling", "file"],
)
def test_a_host_that_asks_and_whose_hooks_have_moved_stops(tmp_path, flags):
    files = {
        "vllm/__init__.py": VLLM["vllm/__init__.py"],
        "serve.yaml": "\ufeffport: 1\r\ntool-call-parser: unspool\r\n",
    }
    result = run(tmp_path, files, REGISTER, *[flag.format(tmp_path) for flag in flags])
    assert result.returncode == 1
    assert result.stderr.startswith("unspool cannot plug into vLLM 9.0: No module named 'vllm.tool_parsers'.")
    assert "tested with vLLM 0.35" in result.stderr


def test_a_program_that_asks_without_flags_is_told_the_same(tmp_path):
    result = run(tmp_path, VLLM, REGISTER + IMPORT + "ParserManager.get_parser(tool_parser_name='unspool')")
    assert result.returncode == 1
    assert "tested with vLLM 0.35" in result.stderr
