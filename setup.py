"""Compiles the per-token modules with mypyc. Without a C compiler the same source is installed as it is."""

import os
import sys
from pathlib import Path

from setuptools import Extension, setup

PER_TOKEN_MODULES = [
    "events.py",
    "decoding/decoder.py",
    "decoding/filters.py",
    "decoding/ids.py",
    "decoding/table.py",
    "decoding/utf8.py",
    "parsing/**/*.py",
    "stream/*.py",
    "openai/backend.py",
    "openai/chat.py",
    "openai/chunks.py",
    "openai/completions.py",
    "openai/options.py",
    "openai/steps.py",
]


def extensions() -> list[Extension]:
    # A compiled module would hide later edits to its source, so editable installs stay uncompiled.
    if os.environ.get("UNSPOOL_COMPILE") == "0" or not {"bdist_wheel", "build_ext"} & set(sys.argv):
        return []
    from mypyc.build import mypycify

    found = [path for pattern in PER_TOKEN_MODULES for path in sorted(Path("src/unspool").glob(pattern))]
    paths = [path.as_posix() for path in found if path.name != "__init__.py"]
    options = ["--config-file=", "--ignore-missing-imports", "--follow-imports=silent", "--no-site-packages"]
    modules: list[Extension] = mypycify(
        [*options, *paths], group_name="unspool._compiled", opt_level="2", debug_level="0"
    )
    for module in modules:
        module.optional = True
        if sys.platform != "win32":
            # A newer compiler's warning must not cost the speed. Hidden functions are called directly, or inlined.
            flags = [flag for flag in module.extra_compile_args if flag != "-Werror"]
            module.extra_compile_args = [*flags, "-fvisibility=hidden"]
    return modules


setup(ext_modules=extensions())
