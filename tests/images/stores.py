"""Stores of images on a cache of a test's own, and a look into what they give."""

import contextlib
import os
import tempfile
import threading
from dataclasses import replace
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from envfleet import RolloutLost, image_keys, spec
from envfleet.images.image import BuildLimits, Ids, ImageSource
from envfleet.images.store import ImageStore
from envfleet.isolation.cgroups import Caps
from support import write_files

IDS = Ids(1_900_000_000, 65536)
LIMITS = BuildLimits(IDS, networks=None, cgroups=None, caps=Caps(2**29, 256, 1024), disk=2**30)


class Stores:
    """Makes stores, each as a new node would. Those with the same `machine` share a cache."""

    def __init__(self, folder):
        self.folder, self._made, self._folders = folder, [], 0

    def new(self, machine="a", **images):
        store = ImageStore(self.folder / f"node-{len(self._made)}", lambda: None, self.folder / machine)
        store.configure(spec.Images(**images))
        self._made.append(store)
        return store

    def source(self, dockerfile, files=None, **fields):
        self._folders += 1
        folder = write_files(self.folder / f"context-{self._folders}", {"Dockerfile": dockerfile, **(files or {})})
        return ImageSource(image_keys.of_folder(folder), folder, **fields)

    def files(self, pattern):
        """What the cache of the first machine holds."""
        return list((self.folder / "a").glob(pattern))

    async def close(self):
        for store in self._made:
            await store.close()


async def get(store, source, **limits):
    """An image, by its reference or its source, which is released at once."""
    source = ImageSource(image_keys.of_reference(source)) if isinstance(source, str) else source
    image = await store.get(source, replace(LIMITS, **limits))
    image.release()
    return image


def file_in(image, path):
    """Where the topmost layer that has a path keeps it, or None."""
    found = (image.top / layer / path.lstrip("/") for layer in image.layers)
    return next((file for file in found if os.path.lexists(file)), None)


def text_in(image, path):
    return file_in(image, path).read_text().strip()


def layers_on_disk(image):
    return {folder.name for folder in image.top.iterdir() if len(folder.name) == 64}


async def failure_of(store, source, **limits):
    """The message and the hint of the fault that asking for an image gives."""
    with pytest.raises(RolloutLost) as raised:
        await get(store, source, **limits)
    assert raised.value.reason == "image"
    return f"{raised.value.message} {raised.value.hint}"


def layer(folder, files):
    """A new folder in `folder` with these files, to push as a layer."""
    return write_files(Path(tempfile.mkdtemp(dir=folder)), files)


class Front(ThreadingHTTPServer):
    """Passes requests on to a registry, with faults: 429 for the next `refusals` manifests, and a pause in each layer.

    A layer stops half-way until `go_on` is set.
    """

    def __init__(self, registry):
        super().__init__(("127.0.0.1", 0), _Passer)
        self.registry, self.address = registry, f"127.0.0.1:{self.server_port}"
        self.refusals, self.go_on = 0, threading.Event()
        self.go_on.set()
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def serving(self, reference):
        return reference.replace(self.registry.address, self.address)

    def handle_error(self, *_):
        """Clients that are killed, and those that try TLS first, are expected."""

    def close(self):
        self.go_on.set()
        self.shutdown()
        self.server_close()


class _Passer(BaseHTTPRequestHandler):
    def handle(self):
        if self.rfile.peek(1)[:1] == b"\x16":  # TLS
            self.wfile.write(b"HTTP/1.0 400 Bad Request\r\n\r\n")
        else:
            super().handle()

    def do_GET(self):
        if "/manifests/" in self.path and self.server.refusals:
            self.server.refusals -= 1
            self.wfile.write(b"HTTP/1.0 429 Too Many Requests\r\nRetry-After: 0\r\n\r\n")
            return
        with contextlib.closing(HTTPConnection(self.server.registry.address)) as upstream:
            upstream.request("GET", self.path, headers={"Accept": ", ".join(self.headers.get_all("Accept", []))})
            reply = upstream.getresponse()
            body = reply.read()
        self.send_response(reply.status)
        for name in ("Content-Type", "Content-Length"):
            self.send_header(name, reply.headers[name])
        self.end_headers()
        self.wfile.write(body[: len(body) // 2])
        if len(body) > 2**20:
            self.server.go_on.wait()
        self.wfile.write(body[len(body) // 2 :])

    def log_message(self, *_):
        pass
