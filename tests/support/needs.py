"""Heavy requirements: a test skips without them, except in CI, where that would hide it."""

import importlib
import os

import pytest


def lacking(reason):
    if os.environ.get("CI"):
        pytest.fail(f"CI must run every test, but {reason}")
    pytest.skip(reason, allow_module_level=True)


def need(module):
    try:
        return importlib.import_module(module)
    except ImportError:
        lacking(f"{module} is not installed")
