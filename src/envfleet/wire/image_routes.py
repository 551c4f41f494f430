"""A node's HTTP routes for images and build folders, which are too large for a link."""

import contextlib
from collections.abc import AsyncIterator

import aiohttp
from yarl import URL

from envfleet.wire.endpoint import Endpoint, error_in
from envfleet.wire.messages import Layers
from envfleet.wire.protocol import pack

EXPORT, IMAGE, FOLDER = "/node/export", "/node/image", "/node/build-folder"
COPY_TIMEOUT = 3600.0


def url_of(node: Endpoint, route: str, key: str) -> URL:
    """The address of a route for the image with this key."""
    return URL(node.url + route).with_query(key=key)


@contextlib.asynccontextmanager
async def exported(
    http: aiohttp.ClientSession, node: Endpoint, key: str, layers: list[str]
) -> AsyncIterator[aiohttp.StreamReader]:
    """An image from a node that has it, with only these of its layers."""
    with node.explaining_failures():
        response = await http.post(url_of(node, EXPORT, key), data=pack(Layers(layers)), **node.options())
    async with response:
        if not response.ok:
            raise await error_in(response)
        yield response.content
