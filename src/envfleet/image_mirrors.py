"""What a spec's `images.mirrors` say: for a registry, another to try first, and for an image, what stands in for it."""

import re

from envfleet import image_keys
from envfleet.errors import SpecError

_PORT = r":[0-9]{1,5}"
# As in Docker, a plain word with a number is an image, such as node:20, unless a slash follows.
_REGISTRY = rf"(?:localhost|[a-z0-9-]+(?:\.[a-z0-9-]+)+)(?:{_PORT})?|[a-z0-9-]+{_PORT}(?=/)"
_PLACE = re.compile(rf"(?:{_REGISTRY})(?:/[a-z0-9][a-z0-9._-]*)*/?")
_APT_SOURCE = re.compile(r"deb https?://[\w.:/~+-]+(?: [a-z0-9][a-z0-9./-]*){2,}", re.ASCII)


def is_registry(text: str) -> bool:
    """Whether this is a registry's host, with or without a port."""
    return "/" not in text and _is_place(f"{text}/")


def is_apt_source(stand_in: str) -> bool:
    """Whether a stand-in is a source of Debian's packages, and not an image."""
    return stand_in.startswith("deb ")


def of_registries(mirrors: dict[str, str]) -> dict[str, str]:
    """The mirror of each registry, or folder of one, that has a mirror."""
    return {place.rstrip("/"): mirror.rstrip("/") for place, mirror in mirrors.items() if _is_place(place)}


def stand_ins(mirrors: dict[str, str]) -> dict[str, str]:
    """By an image's key, the apt source or the key of the image that stands in for it."""
    return {
        image_keys.of_reference(name): other if is_apt_source(other) else image_keys.of_reference(other)
        for name, other in mirrors.items()
        if not _is_place(name)
    }


def check(mirrors: dict[str, str]) -> dict[str, str]:
    """Return them, or raise ValueError."""
    for name, other in mirrors.items():
        if re.search("@(?!sha256:)", f"{name} {other}"):  # It is not quoted, since it may hold a password.
            raise ValueError("a mirror's address holds no login; run `docker login` for it")
        if _is_place(name):
            if not _is_place(f"{other.removesuffix('/')}/"):
                raise ValueError(
                    f"{name} is a registry, so its mirror is written like mirror.example.com/hub, and not {other!r}"
                )
        elif not _is_reference(name):
            raise ValueError(f"{name!r} is neither a registry, such as docker.io, nor an image, such as python:3.12")
        elif not _APT_SOURCE.fullmatch(other) and not _is_reference(other):
            raise ValueError(
                f"{name} is an image, so it takes another image or a line like `deb URL bookworm main`, not {other!r}"
            )
    return mirrors


def _is_place(text: str) -> bool:
    return bool(_PLACE.fullmatch(text))


def _is_reference(text: str) -> bool:
    try:
        image_keys.of_reference(text)
    except SpecError:
        return False
    return True
