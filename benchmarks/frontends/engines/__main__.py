import asyncio
import signal
import sys
from importlib import import_module
from pathlib import Path

import uvloop
from msgspec import json

from frontends.engines.batch import Batch, Script


async def main(protocol: str, port: str, step: str, scripts: str, model: str) -> None:
    batch = Batch(json.decode(Path(scripts).read_bytes(), type=list[Script]), float(step))
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, batch.release)
    await asyncio.gather(import_module(f"frontends.engines.{protocol}").serve(batch, int(port), model), batch.run())


uvloop.run(main(*sys.argv[1:]))
