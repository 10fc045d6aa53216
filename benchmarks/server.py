"""Runs `unspool serve` beside vllm-rs, smg and Dynamo's frontend. docs/benchmarks.md has the method.

python benchmarks/server.py                                           # everything; rewrites docs/benchmarks.md
python benchmarks/server.py --quick --only agent chat core vllm-rs    # a part, printed only
"""

import argparse
import os
import sys
from pathlib import Path

import environment

MODEL = "ibm-granite/granite-4.0-350m"
PEERS = "smg==1.13.0 smg-grpc-proto==0.4.28 aiohttp grpcio packaging psutil py-cpuinfo pyzmq uvloop"
# Of vLLM only the program `vllm-rs` is used. Dynamo would hold back pydantic, which its frontend does not need.
PEERS_ALONE = "vllm==0.35.0 ai-dynamo==1.6.1 ai-dynamo-runtime==1.6.1"
ROWS = ["agent", "prompt", "first", "chat", "tiny", "start", "open", "streams", "flat", "stalls"]
CONTENDERS = ["http", "core", "vllm-rs", "smg", "dynamo"]
# The peers listen on every interface, so they get none but loopback.
ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--only",
        nargs="+",
        default=[],
        choices=ROWS + CONTENDERS,
        metavar="NAME",
        help=f"some rows ({', '.join(ROWS)}), some contenders ({', '.join(CONTENDERS)}), or both; "
        "http and core are unspool with --engine vllm and --engine vllm-core",
    )
    parser.add_argument("--stalls", default="", metavar="REGEX", help="only the heavy requests whose names match")
    parser.add_argument("--quick", action="store_true", help="fewer rounds, streams and requests")
    parser.add_argument("--rounds", type=int, metavar="N", help="of the rows of CPU time: 11, or 2 if quick")
    parser.add_argument("--compiled", type=Path, metavar="FOLDER", help="use the unspool there, compiled or plain")
    parser.add_argument("--attach", metavar="COMMAND", help="a profiler for each unspool, with {pid} and {name} in it")
    parser.add_argument("--docs", type=Path, metavar="FOLDER", help="write there, even after a quick or partial run")
    parser.add_argument("--model", type=Path, help=argparse.SUPPRESS)  # given once the network is gone
    options = parser.parse_args()
    options.rows = [row for row in ROWS if row in options.only] or ROWS
    options.contenders = [name for name in CONTENDERS if name in options.only] or CONTENDERS
    if options.rounds is not None and options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not (options.docs or options.only or options.stalls or options.quick or options.rounds or options.attach):
        options.docs = environment.ROOT / "docs"
    return options


def main() -> None:
    options = arguments()
    if options.model:
        from frontends.run import run

        sys.exit(run(options))
    if options.compiled and not (options.compiled / "unspool").is_dir():
        sys.exit(f"{options.compiled} holds no package unspool.")
    environment.enter(environment.HOME / "frontends", PEERS, PEERS_ALONE, extras=["server", "vllm-core"])

    from huggingface_hub import snapshot_download

    build = options.compiled or environment.build(compiled=True)
    model = snapshot_download(MODEL, allow_patterns=["*.json", "*.jinja"])
    os.execvp(ISOLATED[0], [*ISOLATED, sys.executable, *sys.argv, "--compiled", build.resolve(), "--model", model])


if __name__ == "__main__":
    main()
