"""The shells of an image box: its lasting one, and new ones for rewards."""

import asyncio
from functools import partial

from envfleet.errors import Unsaveable
from envfleet.runtimes.image import container, kit, shell_profile, tools_run
from envfleet.runtimes.image.box import ImageBox
from envfleet.runtimes.image.shell_bash import BoxBash
from envfleet.runtimes.image.shell_pipes import PrintedPipe
from envfleet.shell import state
from envfleet.shell.bash import LISTING_SECONDS
from envfleet.shell.lasting import ENDED, RESTARTED
from envfleet.shell.output import Output, encode, ending, joined, timed_out
from envfleet.system.tasks import background
from envfleet.system.threads import outlast

_LONG_LISTING = 2**16  # Bytes from which reading one could hold up the agent's other rollouts.


class BoxShell:
    """A box's lasting shell, which starts with its first command. Commands take turns."""

    def __init__(self, box: ImageBox) -> None:
        self._box = box
        self._turn = asyncio.Lock()
        self._bash: BoxBash | None = None
        self._printed: PrintedPipe | None = None  # It outlasts a shell, as that shell's jobs do.
        self._restarted = False  # Whether a shell has ended, and no result has told of it.
        self._closed = False
        self.keeps_state = False  # Set before its first command, this makes it ready for `save`.

    @property
    def pids(self) -> list[int]:
        """The node's pid of its bash, if one runs."""
        return [] if self._bash is None else self._bash.own_pid()

    async def run(self, command: str, timeout: float, limit: int) -> str:
        """What a command prints, up to `limit` bytes, and how it ended. Raises `TimeoutError` with the same.

        If this is cancelled, it returns once the command is stopped.
        """
        async with self._turn:
            bash, printed = await self._ready(limit)
            code, all_killed = None, True
            try:
                code = await bash.run(encode(command), timeout)
            finally:
                text = printed.take(limit).decode(errors="replace")
                if code is None:
                    all_killed = await self._stop_command(bash, printed, limit)
            if ended := bash.ended:
                await self._let_go(bash)
            restarted, self._restarted = self._restarted, False
        how = timed_out(timeout, all_killed) if code is None else ending(code)
        result = joined(RESTARTED if restarted else "", text, how, ENDED if ended else "")
        if code is None:
            raise TimeoutError(result)
        return result

    async def save(self) -> bytes:
        """Its state, between commands."""
        if self._turn.locked():
            raise Unsaveable("a command still runs in its shell")
        async with self._turn:
            changes, restarted = None, self._restarted
            if (bash := self._bash) is not None and bash.ended:
                await bash.check_ending()
                restarted = True
            elif bash is not None:
                if not bash.is_prepared:
                    raise Unsaveable("its shell was interrupted as it read its profile")
                listing = await bash.listing()
                compare = partial(state.changes, bash.first_listing, listing)
                changes = await asyncio.to_thread(compare) if len(listing or b"") > _LONG_LISTING else compare()
            unshown = Output(0) if self._printed is None else self._printed.unshown()
        return bytes(state.SavedShell(changes, restarted, unshown, []))

    async def resume(self, part: bytes) -> None:
        """Take up what `save` gave, in a new bash that does not read the profile. The jobs of an earlier one go on."""
        saved = state.read_saved(part, [])
        async with self._turn:
            if (old := self._bash) is not None:
                await old.kill()
                await self._let_go(old)
            if saved.changes is not None:
                bash, _ = await self._ready(0, prepare=False)
                await bash.run(state.script(saved.changes), LISTING_SECONDS)
                state.check_restored(saved.changes, bash.first_listing, await bash.listing())
                bash.is_prepared = True
            if saved.unshown.limit:
                self._printed_pipe(0).start_with(saved.unshown)
            self._restarted = saved.restarted

    def close(self) -> None:
        """Let go of the shell, whose box is being killed. Safe to repeat."""
        self._closed = True
        if self._bash is not None:
            self._bash.close()
        if self._printed is not None:
            self._printed.close()

    async def _ready(self, limit: int, prepare: bool = True) -> tuple[BoxBash, PrintedPipe]:
        """A bash that waits for a command, and what it prints to."""
        if self._bash is not None and self._bash.ended:
            await self._let_go(self._bash)
            self._restarted = True
        printed = self._printed_pipe(limit)
        # The model may have broken the image's bash, or its profile.
        kit_bash = kit.command("bash")
        for program, with_profile in ((self._box.bash, True), (kit_bash, True), (kit_bash, False)):
            bash = self._bash or await self._start(program, printed)
            if self.keeps_state and not bash.is_prepared and bash.first_listing is None:
                bash.first_listing = await bash.listing()
            if prepare and not bash.is_prepared:
                await self._prepare(bash, with_profile, printed, limit)
            if not bash.ended:
                break
            await self._let_go(bash)
            printed.take(limit)  # Why it did not start is nothing that the model's command printed.
        return bash, printed

    def _printed_pipe(self, limit: int) -> PrintedPipe:
        if self._closed:
            raise container.ended()
        with tools_run.as_fault():
            self._printed = self._printed or PrintedPipe(limit)
        return self._printed

    async def _start(self, program: list[str], printed: PrintedPipe) -> BoxBash:
        if self._closed:
            raise container.ended()
        with tools_run.as_fault():
            bash = self._bash = BoxBash(self._box, program)
        try:
            await bash.start(printed.writer)
        except BaseException:
            self._bash = None
            bash.close()
            raise
        return bash

    async def _prepare(self, bash: BoxBash, with_profile: bool, printed: PrintedPipe, limit: int) -> None:
        steps = shell_profile.entering(self._box.workspace)
        if with_profile:
            steps += shell_profile.loading(bash.program, seconds=None)
            if self.keeps_state:  # The bash that read the profile must not be taken for a job.
                steps += " builtin wait $! 2>/dev/null; builtin :;"
        code = None
        try:
            code = await bash.run(encode(steps), shell_profile.PROFILE_SECONDS)
        finally:
            if code is None:
                await self._stop_command(bash, printed, limit)
        bash.is_prepared = True

    async def _stop_command(self, bash: BoxBash, printed: PrintedPipe, limit: int) -> bool:
        """Stop the last command, even if this is cancelled. Says whether all its processes were killed."""
        if self._closed:
            return True
        try:
            await outlast(stopping := background(bash.stop_command()))
        finally:
            printed.take(limit)  # Bash reports each kill, with a pid that a replay would not repeat.
        return stopping.result()

    async def _let_go(self, bash: BoxBash) -> None:
        self._bash = None
        bash.close()
        await bash.check_ending()


async def run_in_new_shell(box: ImageBox, command: str, timeout: float, limit: int) -> str:
    """As `BoxShell.run`, in a shell that has seen nothing of the model's commands."""
    script = [
        "exec 2>&1; IFS= read -r -d '' __envfleet_command;",
        shell_profile.entering(box.workspace),
        # The model can write to ~/.bashrc. That gains it nothing only if it is root, who can replace any program.
        shell_profile.loading(box.bash, shell_profile.PROFILE_SECONDS, with_bashrc=box.user.uid == 0),
        'builtin eval -- "$__envfleet_command" </dev/null',
    ]
    output, given = Output(limit), encode(command).replace(b"\0", b"")
    ran = await tools_run.run(box, [*box.bash, "-c", " ".join(script), "bash"], given, timeout, output, env={})
    return joined(str(output), ran.complaint, ending(ran.code))
