"""The agent's side of `guest.executor`, which runs the trainer's commands in a forked box."""

import asyncio
import base64
import os
import pwd

import msgspec

from envfleet.errors import FleetError, SpecError, WireError, from_wire
from envfleet.guest import contract
from envfleet.runtimes.box import MAX_PRINTED, Command
from envfleet.runtimes.rpc import JsonLine, RpcProcess, bad_reply
from envfleet.system.threads import outlast
from envfleet.wire import messages


class _Result(msgspec.Struct):
    """A `contract.Executed`, decoded."""

    stdout: bytes
    stderr: bytes
    exit_code: int
    timed_out: bool


def check(command: Command, owner: int | None) -> None:
    """Raise `SpecError` unless a forked box has the command's user. `owner` is its own, if that is not the agent's."""
    if command.user and command.user not in _names_of(os.geteuid() if owner is None else owner):
        raise SpecError(
            f"A rollout with no image has one user, so it cannot run a command as {command.user[:100]!r}.",
            hint="Leave `user` out, or give the rollout an `image`.",
        )


async def execute(executor: RpcProcess, command: Command) -> messages.Executed:
    """Have an executor run a command. If this is cancelled, it returns once the command is dead."""
    request = contract.Execute(
        line=command.line,
        cwd=command.cwd,
        env=dict(command.env),
        stdin=base64.b64encode(command.stdin).decode(),
        timeout=command.timeout,
        limit=MAX_PRINTED,
    )
    answer: asyncio.Future[JsonLine | FleetError] = asyncio.get_running_loop().create_future()
    number = executor.request({"execute": request}, answer.set_result)
    try:
        reply = await asyncio.shield(answer)
    except asyncio.CancelledError:
        executor.send(contract.Cancel(cancel=number))
        await outlast(answer)
        raise
    if isinstance(reply, FleetError):
        raise reply
    try:
        if "error" in reply:
            raise from_wire(msgspec.convert(reply["error"], WireError))
        result = msgspec.convert(reply.get("result"), _Result)
    except msgspec.ValidationError as error:
        raise bad_reply(str(error)) from None
    stdout, stderr = result.stdout.decode(errors="replace"), result.stderr.decode(errors="replace")
    return messages.Executed(stdout, stderr, result.exit_code, result.timed_out)


def _names_of(user: int) -> list[str]:
    try:
        return [str(user), pwd.getpwuid(user).pw_name]
    except KeyError:
        return [str(user)]
