"""What `import unspool` gives, and what it leaves for later."""

import subprocess
import sys

import pytest

import unspool


@pytest.mark.parametrize("name", unspool.__all__)
def test_every_public_name_can_be_the_first_one_used(name):
    # Compiled modules share one library, so the order in which they are imported matters.
    subprocess.run([sys.executable, "-c", f"from unspool import {name}"], check=True)


def test_parsing_imports_no_heavy_library():
    code = "import sys, unspool; unspool.parse('', unspool.get_format('hermes')); unspool.Model; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout.split()
    assert not {"jinja2", "pydantic", "huggingface_hub", "typer", "numpy", "asyncio"} & set(loaded)
