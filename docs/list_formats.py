"""Writes formats.md from the catalog: `python docs/list_formats.py`. A test fails when the page is out of date."""

from pathlib import Path

from unspool.formats import catalog
from unspool.formats.writing import write_turn

INTRODUCTION = """# Built-in formats

These are the names that `get_format(calls=..., reasoning=...)`, `--tool-call-parser` and `--reasoning-parser` take.
You rarely need one, since [`load` finds a model's format](derivation.md). The aliases are vLLM's and SGLang's names.
Case and the characters `-_.` do not matter. For a format that is not here, see [adding a format](custom-formats.md).
In the examples, `\\n` is a line break.
"""

DIFFERENCES = r"""## Where a name differs from vLLM's or SGLang's

Every parser name of vLLM 0.35 and SGLang 1.0.1 is known, and the [behaviour rules](behaviour.md) apply to all of them.
So the prompt, and no request switch, says whether reasoning is open. With no prompt, `deepseek_r1`, `ernie45` and
`k2_horizon` start in reasoning; `qwen3`, `kimi_k3`, `cohere_command4`, `seed_oss`, `ernie55`, `hy_v4` and `plamo3` do
so only if a closer follows, and buffer the text until then. Give the prompt, and nothing is buffered. These names
differ further:

- `hf` and `response_template` stand for no fixed format. As flags they mean the model's own; `get_format` refuses them.
- `minimax_m2_append_think` puts no `<think>` before the content, and `minicpmv` leaves a written `\n` and
  `<reserved_12>` as they are, since an output is never rewritten.
- `dots`, `ernie55`, `step3` and `xing4_0` take one line break from each side of a value, and no other whitespace,
  since indentation is part of a value.
- `mimo` leaves `&amp;` in a value, as vLLM does. SGLang unescapes it.
- `cohere_command4` needs `tool_name`, `kimi_k2` a name in each head, and `k2_horizon` one object in each tag. SGLang
  also takes `name`, guesses the tool from the arguments, and takes a list.
- `xlam` takes a list in a code fence as calls only if it names offered tools.
- `olmo3` needs its tags, since bare Python may be the answer.
- `k2_horizon` ends reasoning at any effort's closer, since the effort is not known.
- `hy_v3` and `hy_v4` do not see tags with a checkpoint's suffix, such as `<think:6124c78e>`, if they are special
  tokens. Name no format, and it is derived with the suffix.
- `inkling` and `granite` take reasoning that follows content as content (rule 12). A
  `<|content_invoke_tool_text|>` message of `inkling` is content too, since it has no JSON arguments.
- `ergo` needs token ids, or text with the control tokens spelled out, since its markers decode to nothing.
"""


def table(entries, **turn):
    rows = ["| Name | Aliases | Models | Example |", "| --- | --- | --- | --- |"]
    for name, entry in entries.items():
        example = write_turn(entry.format, **turn).strip().replace("\n", "\\n").replace("|", "\\|")
        aliases = ", ".join(f"`{alias}`" for alias in entry.aliases)
        rows.append(f"| `{name}` | {aliases} | {entry.models} | `` {example} `` |")
    return "\n".join(rows)


def page():
    calls = table(catalog.CALLS, calls=[("tide", {"port": "Oban"})])
    reasoning = table(catalog.REASONING, reasoning="Six sevens.", content="42")
    return f"{INTRODUCTION}\n## Tool calls\n\n{calls}\n\n## Reasoning\n\n{reasoning}\n\n{DIFFERENCES}"


if __name__ == "__main__":
    Path(__file__).with_name("formats.md").write_text(page(), encoding="utf-8")
