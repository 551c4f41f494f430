"""Stores of images on a cache of a test's own, and a look into what they give."""

import contextlib
import os
from dataclasses import replace

from envfleet import image_keys, spec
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
    with contextlib.suppress(FileNotFoundError):
        return {folder.name for folder in image.top.iterdir() if len(folder.name) == 64}
