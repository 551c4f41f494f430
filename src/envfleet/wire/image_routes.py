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
    http: aiohttp.ClientSession, node: Endpoint, key: str, layers: list[str], image_id: str = ""
) -> AsyncIterator[aiohttp.StreamReader]:
    """An image from a node that has it, with only these of its layers. With an id, no other build will do."""
    url = url_of(node, EXPORT, key).update_query(id=image_id)
    with node.explaining_failures():
        response = await http.post(url, data=pack(Layers(layers)), **node.options())
    async with response:
        if not response.ok:
            raise await error_in(response)
        yield response.content


async def put(
    http: aiohttp.ClientSession, node: Endpoint, key: str, body: AsyncIterator[bytes], replace: bool = False
) -> None:
    """Give a node what was `exported`. A node that holds the key keeps its own image, unless it is to `replace` it."""
    url = url_of(node, IMAGE, key).update_query(replace="1" if replace else "")
    async with http.put(url, data=body, **node.options()) as response:
        if not response.ok:
            raise await error_in(response)
