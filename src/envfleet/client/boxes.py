"""What a trainer asks of a rollout's box, checked before anything is sent."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import msgspec

from envfleet import image_keys
from envfleet.client import transfer
from envfleet.errors import SpecError, WorkspaceError
from envfleet.system.threads import share_in_thread
from envfleet.wire import checks, messages

Image = str | os.PathLike[str]
Files = Mapping[str, str | os.PathLike[str]]  # A local file or folder, by its path in the box.


@dataclass(frozen=True, slots=True)
class BoxOrder:
    """A box to open, with the local folder that its image is built from, if any, and the files that it is to get."""

    request: messages.BoxRequest | None = None
    folder: Path | None = None
    setup_files: Sequence[transfer.Upload] = ()
    reward_files: Sequence[transfer.Upload] = ()


PLAIN = BoxOrder()
_NO_REQUEST = messages.BoxRequest()


async def order(
    image: Image | None = None,
    cpus: float | None = None,
    memory: int | str | None = None,
    setup_files: Files | None = None,
    reward_files: Files | None = None,
    *,
    base: messages.BoxRequest = _NO_REQUEST,
) -> BoxOrder:
    """The order for these arguments of `Fleet.rollout`. `base` has what only adapters ask for. Raises `SpecError`."""
    request = msgspec.structs.replace(base, cpus=checks.cpus(cpus), memory=checks.size(memory, "memory"))
    for_setup = _uploads(setup_files, "setup_files", for_reward=False)
    for_reward = _uploads(reward_files, "reward_files", for_reward=True)
    key, folder = await _key_of(image)
    request = msgspec.structs.replace(request, image=key)
    return BoxOrder(None if request == _NO_REQUEST else request, folder, for_setup, for_reward)


async def _key_of(image: Image | None) -> tuple[str, Path | None]:
    if image is None:
        return "", None
    if isinstance(image, str) and image.startswith((".", "/", "~")):
        raise SpecError(f"image is {image!r:.60}, which is no reference.", hint="Pass a folder to build as a Path.")
    if isinstance(image, str):
        return image_keys.of_reference(image), None
    if not isinstance(image, os.PathLike):
        hint = "Pass a reference such as 'ubuntu:24.04', or a Path to a folder with a Dockerfile."
        raise SpecError(f"image is {image!r:.60}.", hint=hint)
    folder = Path(image).absolute()
    return await share_in_thread(("image key", folder), partial(image_keys.of_folder, folder)), folder


def _uploads(files: Files | None, name: str, *, for_reward: bool) -> list[transfer.Upload]:
    hint = "Map each path in the box to a local file or folder."
    if files is None:
        return []
    if not isinstance(files, Mapping):
        raise SpecError(f"{name} is {files!r:.60}.", hint=hint)
    uploads = []
    for path, local in files.items():
        if not isinstance(path, str | os.PathLike) or not isinstance(local, str | os.PathLike):
            raise SpecError(f"{name} maps {path!r:.60} to {local!r:.60}.", hint=hint)
        try:
            upload = transfer.upload_of(Path(local).absolute(), checks.text(os.fspath(path), f"A path in {name}"))
        except WorkspaceError as error:
            raise SpecError(f"In {name}, {error.message}", hint=hint) from None
        upload.for_reward = for_reward
        uploads.append(upload)
    return uploads
