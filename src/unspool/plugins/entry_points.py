"""What a host runs as it starts, whether or not anybody wants unspool there. So it is quick, and it does not fail.

A host's registries are slow to import, and many of its processes never do. Our names are put in each as it arrives.
"""

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from unspool.plugins.hosts import NAME, SGLANG, VLLM, Host, is_asked_for

_VLLM_HOOKS = "unspool.plugins.vllm"


def register_in_vllm() -> None:
    """Offer `--tool-call-parser unspool` and `--reasoning-parser unspool`."""
    _register(
        VLLM,
        {
            "vllm.tool_parsers.abstract_tool_parser": _add_vllm_tool_parser,
            "vllm.reasoning.abs_reasoning_parsers": _add_vllm_reasoning_parser,
            "vllm.parser.parser_manager": _add_vllm_parser,
        },
    )


def register_in_sglang() -> None:
    """Offer `--tool-call-parser unspool`."""
    _register(
        SGLANG,
        {
            "sglang.srt.function_call.parser_names": _add_sglang_name,
            "sglang.srt.function_call.function_call_parser": _add_sglang_detector,
        },
    )


def _register(host: Host, additions: dict[str, Callable[[ModuleType], None]]) -> None:
    if not is_asked_for():
        for name, add in additions.items():
            _after_import(name, add)
        return
    with host.hooks_in_place():
        for name, add in additions.items():
            add(import_module(name))
    host.import_hooks()


def _add_vllm_tool_parser(module: ModuleType) -> None:
    module.ToolParserManager.register_lazy_module(NAME, _VLLM_HOOKS, "UnspoolToolParser")


def _add_vllm_reasoning_parser(module: ModuleType) -> None:
    module.ReasoningParserManager.register_lazy_module(NAME, _VLLM_HOOKS, "UnspoolReasoningParser")


def _add_vllm_parser(module: ModuleType) -> None:
    """Only a whole `Parser` sees the prompt and the ids. There is no registry of those, so their factory is wrapped."""
    original = module.ParserManager.get_parser
    if original.__module__ == __name__:
        return

    def get_parser(*arguments: Any, **keywords: Any) -> Any:
        if NAME not in (*arguments[:2], keywords.get("tool_parser_name"), keywords.get("reasoning_parser_name")):
            return original(*arguments, **keywords)
        return VLLM.import_hooks().get_parser(original, *arguments, **keywords)

    module.ParserManager.get_parser = staticmethod(get_parser)


def _add_sglang_name(module: ModuleType) -> None:
    if NAME not in module.TOOL_CALL_PARSER_NAMES:
        module.TOOL_CALL_PARSER_NAMES.append(NAME)


def _add_sglang_detector(module: ModuleType) -> None:
    hooks = import_module("unspool.plugins.sglang")
    hooks.check_hooks()
    module.FunctionCallParser.ToolCallParserEnum[NAME] = hooks.UnspoolDetector


def _after_import(name: str, add: Callable[[ModuleType], None]) -> None:
    """Add to a module now or, if it has not been imported, once it is. Should that fail, the host goes on without."""

    def try_to_add(module: ModuleType) -> None:
        with suppress(Exception):
            add(module)

    if name in sys.modules:
        try_to_add(sys.modules[name])
    else:
        sys.meta_path.insert(0, _ImportWatch(name, try_to_add))


class _ImportWatch:
    """A finder that leaves one module to the others, and is called back when that has run."""

    def __init__(self, name: str, callback: Callable[[ModuleType], None]) -> None:
        self._name = name
        self._callback = callback
        self._is_finding = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._name or self._is_finding:
            return None
        self._is_finding = True
        try:
            spec = find_spec(name)
        finally:
            self._is_finding = False
        if spec is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name:  # some loaders serve many modules
                self._callback(module)

        loader.exec_module = exec_module
        return spec
