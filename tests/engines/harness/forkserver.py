"""Imports an engine once, which is the slow part, and forks a server for each line of its input.

A line is the JSON of `[arguments, environment, log]`, and its answer is the id of the new process group.
"""

import gc
import importlib
import json
import os
import signal
import sys
from contextlib import suppress


def main(module):
    # The engines print as they load.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    # Otherwise each collection, here and in every fork, would walk all that the engine has imported.
    gc.disable()
    engine = importlib.import_module(module)
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    groups = []
    for line in sys.stdin:
        arguments, environment, log = json.loads(line)
        if not (group := os.fork()):
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            os.setsid()
            os.environ.update(environment)
            if "PYTHONPATH" in environment:
                sys.path.append(environment["PYTHONPATH"])
            for stream in (1, 2):
                os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
            return engine.main(arguments)
        groups.append(group)
        print(group, file=answers)
    # No server outlives the tests, however they end.
    for group in groups:
        with suppress(ProcessLookupError):
            os.killpg(group, signal.SIGKILL)


if __name__ == "__main__":
    main(sys.argv[1])
