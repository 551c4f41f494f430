"""A stand-in for `kubectl proxy`. It has the context `kind`, and there the pod `echo`, whose port sends all back."""

import sys
import time
from socket import AF_UNIX, socket

from aiohttp import web

flags = dict(word.split("=", 1) for word in sys.argv if "=" in word)
if flags["--context"] != "kind":
    sys.exit(f'error: context "{flags["--context"]}" does not exist')


async def forward(request):
    if request.match_info["pod"] != "echo":
        raise web.HTTPForbidden
    websocket = web.WebSocketResponse(protocols=["v4.channel.k8s.io"])
    await websocket.prepare(request)
    for channel in (b"\0", b"\1"):
        await websocket.send_bytes(channel + int(request.query["ports"]).to_bytes(2, "little"))
    async for message in websocket:
        await websocket.send_bytes(message.data)
    return websocket


app = web.Application()
app.router.add_get("/api/v1/namespaces/lab/pods/{pod}/portforward", forward)
listener = socket(AF_UNIX)
listener.bind(flags["--unix-socket"])
time.sleep(0.1)  # On a busy machine the file is there for this long before anybody listens.
web.run_app(app, sock=listener, print=None)
