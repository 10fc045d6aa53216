import re
from pathlib import Path

import pytest


@pytest.mark.parametrize("page", ["tokenizers.md", "integrations/streamers.md"])
def test_the_examples_hold(page):
    text = (Path(__file__).parents[2] / "docs" / page).read_text("utf-8")
    code = "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))
    assert "assert " in code
    exec(code, {})
