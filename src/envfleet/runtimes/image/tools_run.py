"""Runs one program of the shell toolset in an image box, to its end."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from envfleet.runtimes.image import shell_watch
from envfleet.runtimes.image.box import ImageBox
from envfleet.runtimes.image.crun import file_of
from envfleet.runtimes.image.shell_pipes import InboundPipe
from envfleet.shell import shortages
from envfleet.shell.output import Output, joined, timed_out
from envfleet.system.tasks import background
from envfleet.system.threads import outlast

_MAX_COMPLAINT = 8192


class Ran(NamedTuple):
    """A program's exit code, and what it wrote to its error stream."""

    code: int
    complaint: str


async def run(
    box: ImageBox, argv: list[str], given: bytes, timeout: float, output: Output, env: Mapping[str, str]
) -> Ran:
    """Run it with `given` as its input. Raises `TimeoutError` with its output.

    It starts in `/`, since the model may have removed the workspace.
    """
    errors = Output(_MAX_COMPLAINT)
    with contextlib.ExitStack() as streams:
        with as_fault():
            streams.callback(os.close, stdin := file_of(given))
            stdout = streams.enter_context(contextlib.closing(InboundPipe(output.add)))
            stderr = streams.enter_context(contextlib.closing(InboundPipe(errors.add)))
        process = await box.spawn(argv, stdin, stdout.writer, stderr.writer, cwd="/", env=env)
        try:
            in_time = await shell_watch.ends_in_time([process.exited], timeout, process.pids)
        finally:
            if not process.exited.done():
                await outlast(background(process.kill()))
        stdout.read()
        stderr.read()
    if not in_time:
        raise TimeoutError(joined(str(output), timed_out(timeout, all_killed=True)))
    ending = await process.ending()
    return Ran(ending.code, str(errors) + ending.complaint)


@contextlib.contextmanager
def as_fault() -> Iterator[None]:
    """An `OSError` in the block is the node's, and must not reach the model as a tool's."""
    try:
        yield
    except OSError as error:
        raise shortages.overloaded(f"The node could not start a shell tool: {error}.") from None
