"""Keeps a peer's Python from looking up or dialling any host but this one. Harbor and Inspect both fetch data."""

import sys


def _refuse_other_hosts(event, arguments):
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in (None, "127.0.0.1", b"127.0.0.1", "localhost", b"localhost", "::1"):
        raise OSError(f"A test may reach only this machine, and not {host}.")


sys.addaudithook(_refuse_other_hosts)
