"""Runs unspool beside its peers on the same token ids. docs/benchmarks.md has the method.

python benchmarks/run.py                                  # everything; rewrites docs/benchmarks.md and .svg
python benchmarks/run.py --quick --only whole 'English|CJK'    # a part, printed only
"""

import argparse
import os
import sys
import time
from pathlib import Path

import environment


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--only",
        nargs="+",
        default=[],
        metavar="REGEX",
        help="measure what matches all of these, in a name such as 'whole English step=1 ChatStream (compiled)'; "
        "the parts are decoding, parsing, whole, readers, worst and footprint",
    )
    parser.add_argument("--quick", action="store_true", help="fewer repeats, an earlier cap, and nothing over 100 KB")
    parser.add_argument("--compiled", type=Path, metavar="FOLDER", help="use the compiled unspool in this folder")
    parser.add_argument("--docs", type=Path, metavar="FOLDER", help="write there, even after a quick or partial run")
    return parser.parse_args()


def main() -> None:
    options = arguments()
    environment.enter()
    builds = {"plain": environment.build(compiled=False)}
    builds["compiled"] = options.compiled.resolve() if options.compiled else environment.build(compiled=True)
    environment.require_compiled(builds["compiled"])
    # The workloads are written with unspool's own `write_turn`.
    sys.path.append(os.fspath(builds["plain"]))

    import chart
    import footprint
    import parts
    import report
    from measuring import FULL, QUICK, Bench

    started = time.monotonic()
    with Bench(builds, QUICK if options.quick else FULL, options.only) as bench:
        results = parts.measure(bench)
        costs = footprint.measure(bench)
    if not results and not costs:
        sys.exit(f"Nothing matches --only {' '.join(options.only)}; see --help.")
    seconds = time.monotonic() - started
    print(report.markdown(results, costs, seconds, in_full=True))
    if options.docs or not (options.only or options.quick):
        docs = options.docs or environment.ROOT / "docs"
        text = report.markdown(results, costs, seconds, in_full=False)
        report.rewrite(environment.ROOT / "docs/benchmarks.md", docs / "benchmarks.md", text)
        chart.draw(results, docs / "benchmarks.svg")
    if any(cell.wrong for (*_, contender), cell in results.items() if contender.ours):
        sys.exit("unspool gave a wrong answer.")


if __name__ == "__main__":
    main()
