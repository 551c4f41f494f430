"""Copies of an eval's build folders. Inspect's logs are often beside the Dockerfile, and keep changing."""

import tempfile
import threading
from pathlib import Path

from envfleet import image_keys
from envfleet.errors import SpecError


class FolderCopies:
    """Each folder as it was at its first use, so that all of an eval's samples have one image. Its methods block."""

    def __init__(self) -> None:
        self._copies: dict[Path, tempfile.TemporaryDirectory[str]] = {}
        self._lock = threading.Lock()

    def of(self, folder: Path) -> Path:
        """The copy of a folder, which is made now if there is none. Raises SpecError."""
        with self._lock:
            if folder not in self._copies:
                self._copies[folder] = _copied(folder)
            return Path(self._copies[folder].name, "copy")

    def remove_all(self) -> None:
        """Remove the copies, so that the next eval sees its folders afresh."""
        with self._lock:
            while self._copies:
                self._copies.popitem()[1].cleanup()


def _copied(folder: Path) -> tempfile.TemporaryDirectory[str]:
    place = tempfile.TemporaryDirectory(prefix="envfleet-build-")
    try:
        image_keys.copy_folder(folder, Path(place.name, "copy"))
    except (OSError, SpecError) as error:
        place.cleanup()
        raise SpecError(f"The build folder {folder} cannot be copied: {error}") from None
    return place
