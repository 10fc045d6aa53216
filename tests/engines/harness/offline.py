"""Fetches the models' files, and then runs a command with no network but loopback."""

import fcntl
import os
import socket
import struct
import sys

SIOCSIFFLAGS, IFF_UP = 0x8914, 1

if sys.argv[1] != "--inside":
    from tests.engines.harness.servers import CHAT_MODEL, EMBEDDING_MODEL, model_folder

    for name in (CHAT_MODEL, EMBEDDING_MODEL):
        model_folder(name)
    inside = [sys.executable, __file__, "--inside", *sys.argv[1:]]
    os.execvp("unshare", ["unshare", "--map-root-user", "--net", *inside])

with socket.socket() as handle:
    fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
os.execvpe(sys.argv[2], sys.argv[2:], os.environ | {"HF_HUB_OFFLINE": "1"})
