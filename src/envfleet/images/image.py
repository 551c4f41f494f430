"""What is asked of the store of images, and what it gives."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from envfleet.isolation.cgroups import Caps, Cgroups
from envfleet.isolation.network.networks import Networks

BUILD_TIMEOUT = 3600.0


@dataclass(frozen=True)
class ImageSource:
    """An image by its key. A build's `folder` is None if a client has sent it, or if it is not on this node.

    A build pulls only the bases in `pulled_bases`, unless that is None.
    """

    key: str
    folder: Path | None = None
    build_timeout: float = BUILD_TIMEOUT
    pulled_bases: frozenset[str] | None = None

    def may_pull(self, base: str) -> bool:
        """Whether its build may pull the base with this key."""
        return self.pulled_bases is None or base in self.pulled_bases


class BaseLacking(Exception):
    """A build has stopped for want of a base that it may not pull."""

    def __init__(self, key: str) -> None:
        super().__init__(key)
        self.key = key


@dataclass(frozen=True)
class Ids:
    """The node's user and group ids that stand for a box's: `count` of them, from `first` for the box's root."""

    first: int
    count: int

    @property
    def ranges(self) -> list[tuple[int, int, int]]:
        """As the lines of an id map: a box's id, the node's, and how many follow.

        Root has its own, since for a user who is not root it stands apart from the rest, and no line may span both.
        """
        return [(0, self.first, 1), (1, self.first + 1, self.count - 1)]


@dataclass(frozen=True)
class BuildLimits:
    """How a build is confined. With no `networks` it has the node's."""

    ids: Ids
    networks: Networks | None
    cgroups: Cgroups | None
    caps: Caps
    disk: int


@dataclass(frozen=True)
class Image:
    """An unpacked image, which stays on the disk until `release` is called.

    `layers` are overlayfs layers, topmost first, by short paths from the folder `top`. Their files have the ids that
    the image gives them. The other fields are its USER, WORKDIR, ENV and ENTRYPOINT, and its config's digest.
    """

    key: str
    top: Path
    layers: tuple[str, ...]
    user: str
    workdir: str
    variables: dict[str, str]
    entrypoint: tuple[str, ...]
    release: Callable[[], None]
    id: str = ""
