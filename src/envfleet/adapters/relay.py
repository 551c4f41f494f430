"""Lets another process of this machine make a rollout's calls, while this one sees every fault."""

import asyncio
import secrets
import weakref

from aiohttp import web

from envfleet.adapters.trainer_rollout import TrainerRollout
from envfleet.chat import TOO_DEEP, BadArguments
from envfleet.errors import FleetError, LimitExceeded, printable

MAX_REQUEST = 64 * 2**20


def _text_reply(text: str, is_error: bool = False) -> web.Response:
    return web.json_response({"content": [{"type": "text", "text": text}], "isError": is_error})


class Relay:
    """An HTTP server on loopback that lists a rollout's tools and runs its calls. It starts on first use."""

    def __init__(self) -> None:
        self._rollouts: weakref.WeakValueDictionary[str, TrainerRollout] = weakref.WeakValueDictionary()
        self._runner: web.AppRunner | None = None
        self._starting = asyncio.Lock()

    async def url_for(self, rollout: TrainerRollout) -> str:
        """A new URL for a rollout. It is the only credential, and is good for that rollout alone."""
        async with self._starting:
            if self._runner is None:
                app = web.Application(client_max_size=MAX_REQUEST)
                app.add_routes([web.get("/{key}", self._list), web.post("/{key}", self._call)])
                runner = web.AppRunner(app, access_log=None)
                await runner.setup()
                await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
                self._runner = runner
        key = secrets.token_urlsafe(24)
        self._rollouts[key] = rollout
        return f"http://127.0.0.1:{self._runner.addresses[0][1]}/{key}"

    async def close(self) -> None:
        """Stop the server. Safe to repeat."""
        runner, self._runner = self._runner, None
        if runner is not None:
            await runner.cleanup()

    def _rollout(self, request: web.Request) -> TrainerRollout:
        if (rollout := self._rollouts.get(request.match_info["key"])) is None:
            raise web.HTTPNotFound
        return rollout

    async def _list(self, request: web.Request) -> web.Response:
        rollout = self._rollout(request)
        tools = await rollout.fleet.run(rollout.tools())
        return web.json_response(
            [
                {"name": tool.name, "description": printable(tool.description), "inputSchema": tool.input_schema}
                for tool in tools
            ]
        )

    async def _call(self, request: web.Request) -> web.Response:
        rollout = self._rollout(request)
        try:
            body = await request.json()
        except RecursionError:
            return _text_reply(TOO_DEEP, is_error=True)
        except web.HTTPRequestEntityTooLarge:
            fault = LimitExceeded(f"A call is over the limit of {MAX_REQUEST >> 20} MiB.", reason="size")
            await rollout.fleet.run(rollout.fail(fault))
            return _text_reply("")
        try:
            result = await rollout.fleet.run(rollout.call(body["tool"], body["args"] or {}))
        except BadArguments as mistake:
            return _text_reply(str(mistake), is_error=True)
        except FleetError:
            # An error would be retried or shown. The rollout keeps the fault, which stops it before the next turn.
            return _text_reply("")
        reply = {"content": result.content or [{"type": "text", "text": ""}], "isError": result.is_error}
        if isinstance(result.structured_for_model, dict):
            reply["structuredContent"] = result.structured_for_model
        return web.json_response(reply)
