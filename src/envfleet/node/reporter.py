"""Tells every connected balancer how the node is."""

import asyncio
import time
from collections.abc import Callable, Mapping, Set

from envfleet.wire.link import Link
from envfleet.wire.messages import Alias, ImageNews, NodeFacts, NodeHello, NodeLoad
from envfleet.wire.protocol import pack


class Reporter:
    """A node's links to balancers. Changes of load in one turn of the event loop share a push."""

    def __init__(self, facts: Callable[[], NodeFacts], load: Callable[[], NodeLoad]) -> None:
        self._facts, self._load = facts, load
        self._opens_seen: dict[Link, int] = {}
        self._ended: list[str] = []
        self._aliases: list[Alias] = []
        self._images: set[str] = set()  # As the balancers have been told.
        self._builds: dict[str, str] = {}
        self._fetching: dict[str, str] = {}
        self._image_news: ImageNews | None = None
        self._push_due = False
        self._last_linked = time.monotonic()

    def join(self, link: Link, rollouts: list[str], aliases: list[Alias]) -> None:
        """Greet a new link, and keep it up to date."""
        self._opens_seen[link] = 0
        load = self._load()
        load.aliases, load.images = aliases, ImageNews(list(self._images), fetching=self._fetching, builds=self._builds)
        link.push(pack(NodeHello(self._facts(), load, rollouts)))

    def part(self, link: Link) -> None:
        """A link has closed."""
        del self._opens_seen[link]
        self._last_linked = time.monotonic()

    def lost_last_link_within(self, seconds: float) -> bool:
        """Whether no balancer is connected, and one was this recently."""
        return not self._opens_seen and time.monotonic() - self._last_linked <= seconds

    def saw_open(self, link: Link) -> None:
        """A link has sent an `Open`, whatever comes of it."""
        self._opens_seen[link] += 1
        self.load_changed()

    def opened(self, alias: Alias | None) -> None:
        """A slot has been taken. An alias is pushed at once, so that it is known wherever its reply is."""
        if alias is None:
            self.load_changed()
        else:
            self._aliases.append(alias)
            self._push_load()

    def ended(self, rollout: str) -> None:
        """A rollout's slot is free again."""
        self._ended.append(rollout)
        self.load_changed()

    def facts_changed(self) -> None:
        """Push the node's facts now, and its load soon."""
        for link in self._opens_seen:
            link.push(pack(self._facts()))
        self.load_changed()

    def images_changed(self, held: Set[str], fetching: Mapping[str, str], builds: Mapping[str, str]) -> None:
        """A new image is pushed at once, so that it is known by the time that the reply to its fetch is."""
        self._fetching = dict(fetching)
        new_builds = dict(builds.items() - self._builds.items())
        self._image_news = ImageNews(list(held - self._images), list(self._images - held), self._fetching, new_builds)
        if held == self._images and not new_builds:
            self.load_changed()
        else:
            self._images, self._builds = set(held), dict(builds)
            self._push_load()

    def load_changed(self) -> None:
        """Push the node's load soon."""
        if not self._push_due:
            self._push_due = True
            asyncio.get_running_loop().call_soon(self._push_load)

    def _push_load(self) -> None:
        load = self._load()
        load.ended, load.aliases, load.images = self._ended, self._aliases, self._image_news
        self._ended, self._aliases, self._image_news, self._push_due = [], [], None, False
        for link, opens_seen in self._opens_seen.items():
            load.opens_seen = opens_seen
            link.push(pack(load))
