"""The images that are ready on one node, and its pins on them."""

import dataclasses
import json
import platform
from collections.abc import Callable
from dataclasses import dataclass

from envfleet.images import catalog, opaque_folders
from envfleet.images.catalog import Catalog, StoredImage
from envfleet.images.image import Image
from envfleet.images.jobs import failure
from envfleet.images.storage import Storage

_ARCHITECTURES = {"x86_64": ("amd64", "386", "x86_64"), "aarch64": ("arm64", "arm", "aarch64")}


@dataclass
class ReadyImage:
    """An image that this node has fetched or checked. `digests` and `sizes` are its layers', lowest first."""

    id: str
    digests: list[str]
    sizes: list[int]
    _image: Image
    _storage: Storage
    _pin: int | None = None
    _holders: int = 0

    @classmethod
    def read(cls, key: str, stored: StoredImage, all_stored: Catalog, storage: Storage) -> "ReadyImage":
        """Describe an image that is pinned. This blocks. Raises RolloutLost if no box could be made of it."""
        top, layers = storage.root / "overlay", all_stored.chain(stored.layer)
        if not layers:
            raise failure(f"The image {key} has no files.")
        for layer in layers:
            opaque_folders.mark_for_all(top / layer.id)
        try:
            whole = json.loads(catalog.config_of(storage.root, stored.id))
        except FileNotFoundError:
            raise failure(f"The image {key} has Docker's first format.", "Push it with a newer Docker.") from None
        runnable = _ARCHITECTURES[platform.machine()]
        if (architecture := whole.get("architecture") or runnable[0]) not in runnable:
            raise failure(
                f"The image {key} is for {architecture} processors, and this node's are {runnable[0]}.",
                "Use nodes of that kind, or an image for these.",
            )
        config = whole.get("config") or {}
        image = Image(
            key=key,
            top=top,
            layers=tuple(f"l/{(top / layer.id / 'link').read_text().strip()}" for layer in layers),
            user=config.get("User") or "",
            workdir=config.get("WorkingDir") or "",
            variables=dict(text.split("=", 1) for text in config.get("Env") or () if "=" in text),
            entrypoint=tuple(config.get("Entrypoint") or ()),
            release=lambda: None,
            id=stored.id,
        )
        layers.reverse()
        return cls(stored.id, [layer.digest for layer in layers], [layer.size for layer in layers], image, storage)

    def hold(self) -> Image | None:
        """The image, which stays until it is released, or None if it is gone or going. One pin serves all holders."""
        if self._pin is None:
            self._pin = self._storage.pin(self.id)
        if self._pin is None:
            return None
        self._holders += 1
        return dataclasses.replace(self._image, variables=dict(self._image.variables), release=self._releaser())

    def _releaser(self) -> Callable[[], None]:
        released = False

        def release() -> None:
            nonlocal released
            if not released:
                released = True
                self._holders -= 1
                if not self._holders and self._pin is not None:
                    self._storage.unpin(self._pin)
                    self._pin = None

        return release
