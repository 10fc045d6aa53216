"""Compiles the hot modules with mypyc. If any part of that fails, the same source is installed as it is."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

COMPILED_MODULES = [
    # What each request passes through.
    "server/attachments.py",
    "server/gate.py",
    "server/observation.py",
    "server/scheduler.py",
    "server/service.py",
    # What each message, tool and piece of a prompt does.
    "pacing.py",
    "chat/fields.py",
    "chat/history.py",
    "chat/tools.py",
    "prompts/budget.py",
    "prompts/conventions.py",
    "prompts/encoder.py",
    "prompts/encoders/spellings.py",
    "prompts/guards.py",
    "prompts/metering.py",
    "prompts/notations.py",
    "prompts/piece_cache.py",
    "prompts/recasts.py",
    "prompts/values.py",
    # What each token does.
    "engines/events.py",
    "engines/http.py",
    "outbox.py",
    "engines/vllm_reader.py",
    "engines/vllm_core/core.py",
    "engines/vllm_core/flow.py",
    "server/exchange.py",
    "server/link.py",
    "server/reply.py",
    "events.py",
    "decoding/decoder.py",
    "decoding/filters.py",
    "decoding/ids.py",
    "formats/call_ids.py",
    "parsing/**/*.py",
    "stream/*.py",
    "backend.py",
    "logprobs.py",
    "protocols/choices.py",
    "protocols/envelope.py",
    "protocols/output_ids.py",
    "protocols/parts.py",
    "protocols/report.py",
    "protocols/sse.py",
    "protocols/streams.py",
    "protocols/chat_completions/logprobs.py",
    "protocols/*/writer.py",
]
# These get -O2. The readers' generators make so much C that it would double their time, for a few per cent.
HOT_MODULES = """
    decoder ids characters cursor text stops router quoting builder machine sink generation roles
    sse choices parts writer streams
"""
HOT_SUFFIXES = tuple(f"___{name}.c" for name in HOT_MODULES.split())
HOT_UNIT = Path("build/hot.c")
# pip hides a build's output, so the reason for a failure goes into the package, for the command line to tell.
FAILURE_NOTE = "unspool/build-failure.txt"


def extensions() -> list[Extension]:
    from mypyc.build import mypycify

    found = [path for pattern in COMPILED_MODULES for path in sorted(Path("src/unspool").glob(pattern))]
    paths = [path.as_posix() for path in found if path.name != "__init__.py"]
    options = ["--config-file=", "--ignore-missing-imports", "--follow-imports=silent", "--no-site-packages"]
    signatures, unchecked = Path("src/unspool/signatures.py"), Path("build/signatures.py")
    unchecked.parent.mkdir(exist_ok=True)
    unchecked.write_text(signatures.read_text("utf-8").replace('Annotated[T, "checked"]', "T | Any"), "utf-8")
    options += ["--shadow-file", signatures.as_posix(), unchecked.as_posix()]
    # With a C file for each module, they can be compiled side by side.
    modules: list[Extension] = mypycify(
        [*options, *paths], group_name="unspool._compiled", multi_file=True, opt_level="1", debug_level="0"
    )
    modules[0].sources = with_hot_unit(modules[0].sources)
    for module in modules:
        module.include_dirs.append("build/unspool")
        if sys.platform != "win32":
            # A newer compiler's warning must not cost the speed. Hidden functions are called directly.
            flags = [flag for flag in module.extra_compile_args if flag != "-Werror"]
            module.extra_compile_args = [*flags, "-fvisibility=hidden", "-fno-plt", "-g0"]
    return modules


def with_hot_unit(sources: list[str]) -> list[str]:
    """The C files, with those that every token passes through and mypyc's runtime as one, so that calls are inlined."""
    hot = [source for source in sources if "__native_" not in source or source.endswith(HOT_SUFFIXES)]
    HOT_UNIT.write_text("".join(f'#include "{Path(source).resolve().as_posix()}"\n' for source in hot), "utf-8")
    return [HOT_UNIT.as_posix(), *(source for source in sources if source not in hot)]


class AllOrNothing(build_ext):
    """The modules share one library, so a package with only some of them cannot be imported."""

    failure = ""

    def finalize_options(self) -> None:
        try:
            self.distribution.ext_modules = extensions()
        except (Exception, SystemExit) as error:  # mypyc exits on an error
            self.failure = f"mypyc failed ({error})"
        super().finalize_options()

    def run(self) -> None:
        root = Path("src" if self.inplace else self.build_lib)
        self._clear(root)
        try:
            if not self.failure:
                super().run()
        except Exception as error:
            self.failure = " ".join(str(error).split())[-300:]
        if self.failure:
            self._clear(root)
            self.extensions = []
            (root / FAILURE_NOTE).write_text(self.failure, encoding="utf-8")
            print(f"warning: unspool is installed as plain Python: {self.failure}", file=sys.stderr)

    def build_extensions(self) -> None:
        compile_in_turn = self.compiler.compile

        def compile_side_by_side(sources: list[str], **options: Any) -> list[str]:
            def compile_one(source: str) -> str:
                level = ["-O2"] if Path(source) == HOT_UNIT and sys.platform != "win32" else []
                return compile_in_turn([source], **options | {"extra_postargs": options["extra_postargs"] + level})[0]

            longest_first = sorted(sources, key=lambda source: (Path(source) != HOT_UNIT, -os.path.getsize(source)))
            with ThreadPoolExecutor(os.cpu_count()) as threads:
                return list(threads.map(compile_one, longest_first))

        self.compiler.compile = compile_side_by_side
        self.parallel = os.cpu_count()
        super().build_extensions()

    def _clear(self, root: Path) -> None:
        """Also of what an earlier build left there."""
        for pattern in (FAILURE_NOTE, "unspool/**/*.so", "unspool/**/*.pyd"):
            for path in root.glob(pattern):
                path.unlink()


# A compiled module would hide later edits to its source, so editable installs stay uncompiled.
compiles = os.environ.get("UNSPOOL_COMPILE") != "0" and bool({"bdist_wheel", "build_ext"} & set(sys.argv))
# The one extension listed here stands in for those that mypyc makes once the build runs.
setup(ext_modules=[Extension("unspool._compiled", [])] if compiles else [], cmdclass={"build_ext": AllOrNothing})
