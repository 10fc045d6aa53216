"""What `unspool parse` costs on real rollouts, beside reading and writing the same lines with `json`.

    python benchmarks/rollouts.py            # CPU time
    python benchmarks/rollouts.py --memory   # peak memory, up to a million records

It runs the unspool that is installed. docs/benchmarks.md has the method.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

MODEL = "ibm-granite/granite-4.0-350m"
ROLLOUTS = Path(__file__).parents[1] / "examples" / "rollouts.jsonl"
UNSPOOL = [sys.executable, "-m", "unspool"]
BASELINE = (
    "import json, sys\nfor line in open(sys.argv[1], 'rb'): sys.stdout.write(json.dumps(json.loads(line)) + '\\n')"
)
# With these, `json` would write each line by itself, and unspool's source would be compiled at each start.
ENVIRONMENT = os.environ | {"PYTHONUNBUFFERED": "", "PYTHONDONTWRITEBYTECODE": ""}


def cost(*command: str | Path) -> tuple[float, float]:
    """CPU seconds and peak MB of the whole process."""
    process = subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def repeated(path: Path, records: int, escapes: bool = False) -> Path:
    lines = ROLLOUTS.read_bytes()
    if escapes:
        lines = lines.replace(b'"content": "', b'"content": "\\u00e9 ')
    with path.open("wb") as file:
        file.writelines(lines for _ in range(records // lines.count(b"\n")))
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--memory", action="store_true")
    parser.add_argument("--escapes", action="store_true", help="put a \\u escape into each message")
    parser.add_argument("--records", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    subprocess.run([*UNSPOOL, "--version"], env=ENVIRONMENT, check=True)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rollouts.jsonl")
        if options.memory:
            for records in (10_000, 1_000_000):
                print(f"{records:>9,} records: {cost(*UNSPOOL, 'parse', MODEL, repeated(path, records))[1]:.0f} MB")
            return
        repeated(path, options.records, options.escapes)
        ratios = []
        for _ in range(options.rounds):
            ours, theirs = cost(*UNSPOOL, "parse", MODEL, path)[0], cost(sys.executable, "-c", BASELINE, path)[0]
            ratios.append(ours / theirs)
            print(f"unspool parse {ours:.2f} s, json {theirs:.2f} s: {ratios[-1]:.2f} times")
        print(f"Median for {options.records:,} records, start-up included: {statistics.median(ratios):.2f} times")


if __name__ == "__main__":
    main()
