"""Copying an image from one node to another: straight there if they can reach each other, and else through here."""

import logging
from weakref import WeakSet

import aiohttp
from yarl import URL

from envfleet import faults
from envfleet.balancer.node_link import NodeLink
from envfleet.errors import FleetError, RolloutLost
from envfleet.spec import is_loopback
from envfleet.wire import image_routes
from envfleet.wire.endpoint import error_in
from envfleet.wire.messages import CopyImage, FindLacking, ListLayers
from envfleet.wire.streams import chunks_of

_log = logging.getLogger(__name__)


class Copier:
    """A balancer is often far from its nodes, and a cloud bills for what leaves it. So it relays only if it must."""

    def __init__(self, http: aiohttp.ClientSession) -> None:
        self._http = http
        self._cut_off: WeakSet[NodeLink] = WeakSet()  # Those that have failed to reach another node.

    async def copy(self, key: str, source: NodeLink, target: NodeLink) -> None:
        """Give `target` the image, with only the layers that it lacks. Raises a fault if that fails."""
        layers = await source.ask(ListLayers(key))
        lacking = (await target.ask(FindLacking(layers.digests))).digests
        try:
            async with source.while_alive(image_routes.COPY_TIMEOUT), target.while_alive():
                if not await self._send_straight(key, lacking, source, target):
                    await self._relay(key, lacking, source, target)
        except (aiohttp.ClientError, OSError) as error:
            why = str(error) or "a node was lost, or it took too long"
            raise RolloutLost(f"The copy from node {source.health.id} broke: {why}.", reason="transfer") from None

    async def _send_straight(self, key: str, layers: list[str], source: NodeLink, target: NodeLink) -> bool:
        """Says whether that could be done. A loopback address may be a tunnel's, and then means nothing to a node."""
        if target in self._cut_off or is_loopback(URL(source.endpoint.url).host or ""):
            return False
        try:
            await target.ask(CopyImage(key, layers, source.endpoint.url))
        except FleetError as error:
            if faults.of(error) not in (faults.REFUSED, faults.NO_ANSWER, faults.CERTIFICATE):
                raise
            _log.info("Images will reach node %s through this balancer. %s", target.health.id, error.message)
            self._cut_off.add(target)
            return False
        return True

    async def _relay(self, key: str, layers: list[str], source: NodeLink, target: NodeLink) -> None:
        async with image_routes.exported(self._http, source.endpoint, key, layers) as body:
            url = image_routes.url_of(target.endpoint, image_routes.IMAGE, key)
            async with self._http.put(url, data=chunks_of(body), **target.endpoint.options()) as response:
                if not response.ok:
                    raise await error_in(response)
