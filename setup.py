"""Compiles the per-token modules with mypyc. If any part of that fails, the same source is installed as it is."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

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
# pip hides a build's output, so the reason for a failure goes into the package, for the command line to tell.
FAILURE_NOTE = "unspool/build-failure.txt"


def extensions() -> list[Extension]:
    from mypyc.build import mypycify

    found = [path for pattern in PER_TOKEN_MODULES for path in sorted(Path("src/unspool").glob(pattern))]
    paths = [path.as_posix() for path in found if path.name != "__init__.py"]
    options = ["--config-file=", "--ignore-missing-imports", "--follow-imports=silent", "--no-site-packages"]
    # A C file for each module can be compiled side by side, and -O2 takes half as long again for a few per cent.
    modules: list[Extension] = mypycify(
        [*options, *paths], group_name="unspool._compiled", multi_file=True, opt_level="1", debug_level="0"
    )
    for module in modules:
        module.include_dirs.append("build/unspool")
        if sys.platform != "win32":
            # A newer compiler's warning must not cost the speed. Hidden functions are called directly.
            flags = [flag for flag in module.extra_compile_args if flag != "-Werror"]
            module.extra_compile_args = [*flags, "-fvisibility=hidden", "-g0"]
    return modules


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

        def compile_side_by_side(sources: list[str], **options: object) -> list[str]:
            largest_first = sorted(sources, key=os.path.getsize, reverse=True)
            with ThreadPoolExecutor(os.cpu_count()) as threads:
                return list(threads.map(lambda source: compile_in_turn([source], **options)[0], largest_first))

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
