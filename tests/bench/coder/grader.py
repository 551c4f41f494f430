"""Five tests of a rollout's work. Between them they need memory, disk, processes, a port and some CPU."""

import socket
import subprocess
import sys
import threading
from pathlib import Path

WORD = sys.argv[1]


def answer():
    return Path("answer.txt").read_text().strip() == WORD


def memory():
    return (bytearray(b"x") * 40 * 2**20).count(b"x") == 40 * 2**20


def disk():
    return Path("build.bin").read_bytes() == bytes(2**21) and Path("copy.bin").write_bytes(bytes(2**21)) == 2**21


def processes():
    return [each.wait() for each in [subprocess.Popen(["sleep", "0.05"]) for _ in range(8)]] == [0] * 8


def port():
    with socket.create_server(("127.0.0.1", 8000)) as listener:
        threading.Thread(target=lambda: listener.accept()[0].sendall(WORD.encode()), daemon=True).start()
        with socket.create_connection(("localhost", 8000)) as link:
            return link.recv(99) == WORD.encode()


for test in (answer, memory, disk, processes, port):
    try:
        print("pass" if test() else "fail", flush=True)
    except OSError as error:
        print("fail:", test.__name__, error, flush=True)
