"""What containers-storage holds, read from its own lists. The programs are pinned, and so is the form of these."""

import base64
import contextlib
import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct, field

from envfleet import image_keys

IMAGES = "overlay-images/images.json"
LAYERS = ("overlay-layers/layers.json", "overlay-layers/volatile-layers.json")
_Record = TypeVar("_Record")


class Layer(Struct, frozen=True):
    """A layer on top of its parent. `digest` and `size` are those of its tar file, which a container's layer lacks."""

    id: str
    parent: str = ""
    digest: str = field(default="", name="diff-digest")
    size: int = field(default=0, name="diff-size")


class StoredImage(Struct, frozen=True):
    """An image, whose `id` is the digest of its config. One with no names is a step of a build, or was replaced."""

    id: str
    layer: str = ""
    names: list[str] = []


class Container(Struct, frozen=True):
    """What buildah works in during one step of a build."""

    layer: str


@dataclass(frozen=True)
class Catalog:
    """All images and layers, by their ids."""

    images: dict[str, StoredImage]
    layers: dict[str, Layer]

    @classmethod
    def read(cls, root: Path) -> "Catalog":
        """What the storage at `root` holds now. Images are read first, since they are written after their layers."""
        images = _records(root / IMAGES, StoredImage)
        layers = [layer for name in LAYERS for layer in _records(root / name, Layer)]
        return cls({image.id: image for image in images}, {layer.id: layer for layer in layers})

    def find(self, name: str) -> StoredImage | None:
        """The image that is stored under this name."""
        return next((image for image in self.images.values() if name in image.names), None)

    def chain(self, top: str) -> list[Layer]:
        """A layer and all below it, topmost first."""
        found = []
        while layer := self.layers.get(top):
            found.append(layer)
            top = layer.parent
        return found

    def under(self, tops: Iterable[str]) -> set[str]:
        """The ids of these layers and of all below them."""
        return {layer.id for top in tops for layer in self.chain(top)}

    def size(self, layers: Iterable[str]) -> int:
        """The bytes of these layers."""
        return sum(self.layers[layer].size for layer in layers)


def name_of(key: str, stand_ins: Mapping[str, str]) -> str:
    """An image's name in storage, which differs with the stand-ins that may have gone into it.

    It is not the image's reference, so buildah takes no stored image for a base unless we give it that one.
    """
    origin = [key, *sorted(stand_ins.items())] if image_keys.is_build(key) else [stand_ins.get(key, key)]
    return f"localhost/envfleet:{hashlib.sha256(msgspec.json.encode(origin)).hexdigest()[:40]}"


def config_of(root: Path, image_id: str) -> bytes:
    """An image's config, byte for byte."""
    name = base64.b64encode(f"sha256:{image_id}".encode()).decode()
    return (root / "overlay-images" / image_id / f"={name}").read_bytes()


def labels_of(root: Path, image_id: str) -> dict[str, str]:
    """An image's labels. One that another program is storing or removing may have none."""
    with contextlib.suppress(FileNotFoundError):
        return (json.loads(config_of(root, image_id)).get("config") or {}).get("Labels") or {}
    return {}


def manifest_of(root: Path, image_id: str) -> bytes:
    """The manifest with which an image was last stored."""
    return (root / "overlay-images" / image_id / "manifest").read_bytes()


def containers_in(folder: Path) -> list[Container]:
    """The containers of one build, which has a folder of its own for them."""
    return [
        each for name in ("containers.json", "volatile-containers.json") for each in _records(folder / name, Container)
    ]


def _records(file: Path, kind: type[_Record]) -> list[_Record]:
    with contextlib.suppress(FileNotFoundError):
        return msgspec.json.decode(file.read_bytes() or b"null", type=list[kind] | None) or []  # type: ignore[valid-type]
    return []
