"""One episode, with every result checked."""

import re

from chaos.coding import episodes, listings
from chaos.coding.programs import PYTEST, WHEEL, wheel

_CUT = "-----"


class WrongResult(Exception):
    """A step did not give what it always gives, so the episode cannot go on."""


class CheckedEpisode:
    """Each command lists the box as it starts and as it ends. Nothing may differ between one command and the next."""

    def __init__(self, name, rollout, in_image, journal):
        self._name, self._rollout, self._in_image, self._journal = name, rollout, in_image, journal
        self._last, self._edited = None, None
        self.differences = []
        self.entries_compared = 0
        self.recovered_before = []  # The numbers of the steps that found a new box.

    async def play(self, task):
        """Returns its scores."""
        await self._rollout.write(WHEEL, wheel())
        for number, step in enumerate(episodes.steps(task, self._in_image)):
            if isinstance(step, episodes.Command):
                output = await self._run(number, step.line)
            else:
                output = await self._rollout.call(step.tool, step.args)
                self._edited = step.args.get("path")
            if step.expected not in output:
                raise WrongResult(f"Step {number} lacks {step.expected!r}: {output}")
        return await self._rollout.reward(PYTEST)

    async def _run(self, number, line):
        name = f"{self._name}/{number}"
        listing = listings.command(f'"$ROOT" /tmp {episodes.IMAGE_FOLDERS if self._in_image else ""}')
        # A command that ran again on top of its own first run would show in the log, and so in the reward.
        lines = ["set -e", self._journal.command(name), "export ROOT=${ROOT:-$PWD}", listing, f"echo {_CUT}"]
        lines += [f'echo {number} >>"$ROOT/commands.log"', line, f"echo {_CUT}", listing]
        text = await self._rollout.call("bash", {"command": "\n".join(lines)})
        self._journal.finished(name)
        try:
            before, output, after = text.split(f"{_CUT}\n")
            self._compare(number, listings.parse(before))
            self._last, self._edited = listings.parse(after), None
        except ValueError:
            rest = re.sub(r"(?m)^(entry\t|[0-9a-f]{32}  ).*\n", "", text)
            raise WrongResult(f"Step {number} failed: {rest}") from None
        return output

    def _compare(self, number, now):
        if self._last is None:
            return
        if now.made != self._last.made:
            self.recovered_before.append(number)
        self.entries_compared += len(now.entries)
        for path, (before, after) in self._last.differences(now).items():
            if not self._was_edited(path):
                self.differences.append(f"Before {self._name}/{number}, {path} went from {before} to {after}")

    def _was_edited(self, path):
        """Whether the `edit` tool has changed this file or folder since the last command. Pytest checks that change."""
        return self._edited is not None and path.endswith((f"/{self._edited}", f"/{self._edited.rpartition('/')[0]}"))
