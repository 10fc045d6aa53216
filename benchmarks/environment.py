"""The peers' virtual environments, and the two builds of unspool. Each is reused while what it was made from holds."""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
import venv
from collections.abc import Iterable
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
HOME = ROOT / ".venv-peers"

PEERS = """
    splintr-rs==0.22.0 tokenizers==0.23.3 transformers==5.27.1 torch==2.13.0 matplotlib tiktoken
    aiohttp cachetools cbor2 cloudpickle fastapi ijson jsonschema llguidance>=1.7.6,<1.8 meteorjson>=3.13,<4
    mistral_common msgspec openai openai-harmony orjson partial-json-parser pillow prometheus_client psutil
    py-cpuinfo pybase64 pydantic pyzmq requests uvloop
"""
# The servers' own requirements are mostly GPU kernels; what their output stages import is listed above.
PEERS_ALONE = "vllm==0.35.0 sglang==1.0.1 xgrammar==0.2.9 apache-tvm-ffi llama-models==0.3.0"

SETTINGS = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "TRANSFORMERS_VERBOSITY": "error",
    # Idle worker threads spin, which would count as CPU time.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}


def enter(home: Path = HOME, peers: str = PEERS, alone: str = PEERS_ALONE, extras: Iterable[str] = ()) -> None:
    """Returns inside the environment at `home`, after making it and starting this program again if need be.

    It has `peers`, `alone` without what they require, and what it takes to build unspool and run it with `extras`.
    """
    os.environ.update(SETTINGS)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    packages = [*peers.split(), *project["project"]["dependencies"], *project["build-system"]["requires"]]
    optional = project["project"]["optional-dependencies"]
    packages += [each for extra in extras for each in optional.get(extra, []) if not each.startswith("unspool[")]
    python, stamp, wanted = home / "bin/python", home / "installed.txt", "\n".join([*packages, alone])
    if not python.exists():
        venv.create(home, with_pip=True, symlinks=True)
    if not stamp.exists() or stamp.read_text() != wanted:
        print(f"Installing the peers in {home}", file=sys.stderr)
        _install(python, *packages)
        _install(python, "--no-deps", *alone.split())
        stamp.write_text(wanted)
    if Path(sys.prefix).resolve() != home.resolve():
        os.execv(python, [python, *sys.argv])


def build(compiled: bool) -> Path:
    """A folder that holds unspool as the checkout has it now."""
    target = HOME / ("unspool-compiled" if compiled else "unspool-plain")
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder)
        shutil.copytree(ROOT / "src", copy / "src", ignore=shutil.ignore_patterns("__pycache__", "*.egg-info", "*.so"))
        for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
            shutil.copy(ROOT / name, copy)
        sources = [*sorted(copy.rglob("*.py")), copy / "pyproject.toml"]
        stamp, digest = target / "sources.txt", hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()
        if not stamp.exists() or stamp.read_text() != digest:
            print(f"Building {target.name}", file=sys.stderr)
            shutil.rmtree(target, ignore_errors=True)
            flags = ["--no-deps", "--no-build-isolation", "--target", target]
            _install(sys.executable, *flags, copy, UNSPOOL_COMPILE=str(int(compiled)))
            if compiled:
                require_compiled(target)
            stamp.write_text(digest)
    return target


def is_compiled(folder: Path) -> bool:
    return any((folder / f"unspool/decoding/decoder{suffix}").exists() for suffix in EXTENSION_SUFFIXES)


def require_compiled(folder: Path) -> None:
    """A failed compilation installs the plain source, which must not be reported as compiled."""
    if not is_compiled(folder):
        sys.exit(f"{folder} holds no compiled unspool. Is there a C compiler?")


def _install(python: str | Path, *arguments: str | Path, **variables: str) -> None:
    command = [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-warn-conflicts"]
    command += arguments
    subprocess.run(command, check=True, env=os.environ | variables, stdout=sys.stderr)
