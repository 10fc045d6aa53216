"""The servers that unspool plugs into, their flags, and what happens where their hooks have moved."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib import import_module
from types import ModuleType

NAME = "unspool"


class Host:
    """`title` is what people call it, and `package` is the name of both its package and our module for it."""

    def __init__(self, title: str, package: str, tested: str) -> None:
        self._title = title
        self._package = package
        self.tested = tested

    def import_hooks(self) -> ModuleType:
        """Our module for this host, once it has made sure of all that it relies on."""
        with self.hooks_in_place():
            hooks = import_module(f"unspool.plugins.{self._package}")
            hooks.check_hooks()
        return hooks

    @contextmanager
    def hooks_in_place(self) -> Iterator[None]:
        """Stop the process if the block fails. A host would log an `Exception` of a plug-in, and go on."""
        try:
            yield
        except Exception as error:
            version = getattr(sys.modules.get(self._package), "__version__", "of unknown version")
            raise SystemExit(
                f"unspool cannot plug into {self._title} {version}: {error}. It is tested with {self._title} "
                f"{self.tested}. Install such a version or a newer unspool, or choose another parser."
            ) from error


VLLM = Host("vLLM", "vllm", tested="0.35 and 0.36")
SGLANG = Host("SGLang", "sglang", tested="1.0")


def is_asked_for() -> bool:
    """Whether the operator has named unspool as a parser."""
    flags = host_flags()
    return NAME in (flags.get("tool-call-parser"), flags.get("reasoning-parser"))


@cache
def host_flags() -> dict[str, str]:
    """The flags that have a value, on the command line or in its `--config` file. No hook is told of them."""
    flags: dict[str, str] = {}
    for argument, following in zip(sys.argv, [*sys.argv[1:], ""], strict=False):
        if argument.startswith("--"):
            name, equals, value = argument[2:].partition("=")
            flags[name.replace("_", "-")] = value if equals else following
    if "config" in flags:
        # What is wrong with the file is for the host to say.
        with suppress(Exception), open(flags["config"], "rb") as file:
            for name, value in import_module("yaml").safe_load(file).items():
                if value is not None:
                    flags.setdefault(name.replace("_", "-"), str(value))
    return flags


def require_names(theirs: type, *names: str) -> None:
    """Check that a host's class has these attributes or, if it is a pydantic model, these fields."""
    known = {*dir(theirs), *getattr(theirs, "model_fields", ()), *getattr(theirs, "__private_attributes__", ())}
    for name in names:
        if name not in known:
            raise AttributeError(f"{theirs.__name__} has no {name}")


def require_parameters(theirs: type, ours: type, *methods: str) -> None:
    """Check that each of our methods overrides one of the host's, and takes all that the host may pass."""
    from inspect import signature

    for method in methods:
        taken = signature(getattr(ours, method)).parameters
        for name in signature(getattr(theirs, method)).parameters:
            if name not in taken:
                raise TypeError(f"{theirs.__name__}.{method} has a new parameter, {name}")
