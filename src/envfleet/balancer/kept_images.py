"""The built images that a balancer keeps for snapshots, which hold only over the very build that they were taken on."""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from weakref import WeakValueDictionary

import aiohttp
import msgspec

from envfleet import faults
from envfleet.balancer import kept_image_files
from envfleet.balancer.kept_image_files import KeptImageFiles, Record
from envfleet.balancer.node_link import NodeLink
from envfleet.errors import FleetError, LimitExceeded, RolloutLost, copy_of
from envfleet.wire import image_routes
from envfleet.wire.messages import FindLacking, ListLayers

LINGER_SECONDS = 60.0  # For which an image stays after its last rollout, since the next of its task often follows.
MAX_DOWNLOADS = 4
MAX_TRIES = 3
_MAX_BESIDE_LAYER = 16 * 2**20  # A piece also has the image's manifest and config.
_DIGEST_PREFIX = "sha256:"
_BROKEN = (faults.TRANSFER, faults.REFUSED, faults.NO_ANSWER)
_log = logging.getLogger(__name__)


class KeptImages:
    """Takes images from nodes, gives them back, and removes those that are no longer used. A key has one build."""

    def __init__(self, http: aiohttp.ClientSession, folder: Path) -> None:
        self._http, self._folder, self._files = http, folder, KeptImageFiles(folder)
        self._used = set(self._files.records)  # Until `keep_only` says which are.
        self._lingering: dict[str, asyncio.TimerHandle] = {}
        self._in_transfer: Counter[str] = Counter()  # Pieces, which stay for that long.
        self._expected: dict[str, dict[str, int]] = {}  # The sizes of the pieces of each image that is being taken.
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()  # By an image's key, or a digest.
        self._download_turns = asyncio.Semaphore(MAX_DOWNLOADS)

    def id_of(self, key: str) -> str | None:
        """The id of the build that is kept under this key, if one is."""
        record = self._files.records.get(key)
        return None if record is None else record.id

    async def take(self, key: str, node: NodeLink) -> None:
        """Copy a node's build to the disk, unless one is kept by the time that those who asked before are done.

        Its fault is recoverable only if the node was lost.
        """
        facts = node.health.facts
        async with self._lock(key):
            for tries_left in reversed(range(MAX_TRIES)):
                try:
                    if self.id_of(key) is None:
                        await self._take(key, node)
                    return
                except FleetError as error:
                    if node.health.lost_because is not None:
                        raise copy_of(node.health.lost_because) from None
                    if facts and node.health.facts and node.health.facts.tag != facts.tag:
                        raise RolloutLost(f"Node {node.health.id} has restarted.", reason="node_lost") from None
                    if isinstance(error, LimitExceeded) or faults.of(error) is faults.NODE_LOST:
                        raise
                    # The next try begins on the link, and so waits until it is known whether the node is lost.
                    if not tries_left or faults.of(error) not in _BROKEN:
                        message = f"The balancer could not keep the image {key}. {error.message}"
                        raise RolloutLost(message, hint=error.hint, reason="unsaved") from None

    async def give(self, key: str, node: NodeLink) -> None:
        """Send a node the layers that it lacks of a kept image, which takes the place of any other build there."""
        record = self._files.records[key]
        with self._transferring(record):
            lacking = (await node.ask(FindLacking([_DIGEST_PREFIX + layer for layer in record.layers]))).digests
            layers = [layer for layer in record.layers if _DIGEST_PREFIX + layer in lacking]
            try:
                async with node.while_alive(image_routes.COPY_TIMEOUT):
                    # Every piece has the manifest of the image that it came from, and the node goes by the last.
                    body = self._files.read([*layers, record.id])
                    await image_routes.put(self._http, node.endpoint, key, body, replace=True)
            except (aiohttp.ClientError, OSError) as error:
                message = f"The image {key} did not reach node {node.health.id}: {_why(error)}."
                raise copy_of(node.health.lost_because or RolloutLost(message, reason="node_unfit")) from None

    def keep_only(self, keys: set[str]) -> None:
        """Remove every other image, unless it is named again within `LINGER_SECONDS`."""
        self._used = set(keys)
        for key in self._lingering.keys() & keys:
            self._lingering.pop(key).cancel()
        for key in self._files.records.keys() - keys - self._lingering.keys():
            self._lingering[key] = asyncio.get_running_loop().call_later(LINGER_SECONDS, self._remove, key)

    def use(self, key: str) -> None:
        """Count this image as used until the next `keep_only`, so that one which lingers does not go before that."""
        self.keep_only(self._used | {key})

    def remove_unused(self) -> None:
        """Remove the images that linger, now."""
        for key in list(self._lingering):
            self._remove(key)

    async def _take(self, key: str, node: NodeLink) -> None:
        image_id = node.health.builds.get(key, "")
        listed = await node.ask(ListLayers(key))
        digests = [digest.removeprefix(_DIGEST_PREFIX) for digest in listed.digests]
        try:
            sizes = dict(zip(digests, listed.sizes, strict=True))
            record = msgspec.convert({"key": key, "id": image_id, "layers": list(sizes)}, Record)
        except (ValueError, msgspec.ValidationError) as error:
            raise FleetError(f"Node {node.health.id} has described it wrongly: {error}.", reason="bad_reply") from None
        self._expected[key] = sizes
        try:
            with self._transferring(record):
                self._require_room(key)
                for digest in record.pieces:
                    async with self._lock(digest):
                        if not self._files.has_piece(digest):
                            await self._download(record, digest, sizes.get(digest, 0), node)
                await self._files.add_record(record)
        except OSError as error:
            message = f"The balancer could not write the image {key} to {self._folder}: {error}."
            raise LimitExceeded(message, hint="Make room on that disk, or let the balancer write there.") from None
        finally:
            del self._expected[key]
        _log.info("The image %s is kept for snapshots, from node %s.", key, node.health.id)
        self.keep_only(self._used)

    async def _download(self, record: Record, digest: str, size: int, node: NodeLink) -> None:
        layers = [] if digest == record.id else [_DIGEST_PREFIX + digest]
        try:
            async with (
                self._download_turns,
                node.while_alive(image_routes.COPY_TIMEOUT),
                image_routes.exported(self._http, node.endpoint, record.key, layers, record.id) as body,
            ):
                await self._files.add_piece(digest, body, size + _MAX_BESIDE_LAYER)
        except (aiohttp.ClientError, ConnectionError, TimeoutError) as error:
            raise RolloutLost(f"The copy from node {node.health.id} broke: {_why(error)}.", reason="transfer") from None

    def _require_room(self, key: str) -> None:
        """Images that linger make way for one that is used."""
        expected = {digest: size for sizes in self._expected.values() for digest, size in sizes.items()}
        needed = sum(size for digest, size in expected.items() if not self._files.has_piece(digest))
        if needed > self._files.room():
            self.remove_unused()
        if needed > (room := self._files.room()):
            raise LimitExceeded(
                f"The balancer has no room to keep the image {key}: it needs {needed >> 20:,} MiB in {self._folder}, "
                f"and may take {room >> 20:,} MiB. Images get {kept_image_files.MAX_SHARE:.0%} of the free disk, "
                f"and never its last {kept_image_files.MIN_FREE >> 30} GiB.",
                hint="Make room on that disk, or push the image to a registry and name it by its digest.",
            )

    def _remove(self, key: str) -> None:
        self._lingering.pop(key).cancel()
        if key in self._files.records:  # Not if it was found damaged.
            self._files.remove_record(key)
        self._files.remove_pieces(but=self._in_transfer)

    def _lock(self, name: str) -> asyncio.Lock:
        return self._locks.setdefault(name, asyncio.Lock())

    @contextlib.contextmanager
    def _transferring(self, record: Record) -> Iterator[None]:
        self._in_transfer += Counter(record.pieces)
        try:
            yield
        finally:
            self._in_transfer -= Counter(record.pieces)
            self._files.remove_pieces(but=self._in_transfer)


def _why(error: Exception) -> str:
    return str(error) or "the node was lost, or it took too long"
