"""Compiles the per-token modules with mypyc. Without a C compiler the same source is installed as it is."""

import os
import sys

from setuptools import Extension, setup

PER_TOKEN_MODULES = [
    "events.py",
]


def extensions() -> list[Extension]:
    # A compiled module would hide later edits to its source, so editable installs stay uncompiled.
    if os.environ.get("UNSPOOL_COMPILE") == "0" or not {"bdist_wheel", "build_ext"} & set(sys.argv):
        return []
    from mypyc.build import mypycify

    paths = [f"src/unspool/{module}" for module in PER_TOKEN_MODULES]
    options = ["--config-file=", "--ignore-missing-imports", "--follow-imports=silent"]
    modules: list[Extension] = mypycify([*options, *paths], group_name="unspool._compiled")
    for module in modules:
        module.optional = True
    return modules


setup(ext_modules=extensions())
