"""What `import unspool` gives, and what it leaves for later."""

import subprocess
import sys

import pytest

import unspool
from tests.support.needs import need


@pytest.mark.parametrize("name", unspool.__all__)
def test_every_public_name_can_be_the_first_one_used(name):
    # Compiled modules share one library, so the order in which they are imported matters.
    subprocess.run([sys.executable, "-c", f"from unspool import {name}"], check=True)


def test_parsing_imports_no_heavy_library():
    code = "import sys, unspool; unspool.parse('', unspool.get_format('hermes')); unspool.Model; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout.split()
    assert not {"jinja2", "pydantic", "huggingface_hub", "typer", "numpy", "asyncio"} & set(loaded)


@pytest.mark.slow
def test_a_type_checker_finds_wrong_arguments(tmp_path):
    need("mypy")
    right = ["import unspool", "model = unspool.load('m')", "model.parse([1], [{'name': 'f'}], 'a', ['b'], None)"]
    wrong = ["unspool.parse(3, unspool.Format())", "unspool.parse('', 'hermes')", "model.stream().feed('a')"]
    (tmp_path / "use.py").write_text("\n".join(right + wrong))
    done = subprocess.run([sys.executable, "-m", "mypy", "use.py"], cwd=tmp_path, capture_output=True, text=True)
    assert [line.split(":")[1] for line in done.stdout.splitlines() if ": error:" in line] == ["4", "5", "6"]
