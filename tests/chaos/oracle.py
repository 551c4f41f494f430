"""The right answer to each request, worked out on the trainer's side from what the trainer sent."""

from chaos.ledger.environment import FOR_EVER, digest
from envfleet import CallTimeout


class CheckedRollout:
    """A rollout of the ledger environment, whose every result is compared with the one that it should have."""

    def __init__(self, rollout, entries, tally, upload=""):
        self.rollout, self.entries = rollout, list(entries)
        self._tally, self._upload = tally, upload

    def twin(self, forked):
        """The checks for a fork of this rollout."""
        return CheckedRollout(forked, self.entries, self._tally, self._upload)

    async def upload(self, text):
        self._upload = text
        await self.rollout.write("upload", text.encode())

    async def enter(self, label, *, padding="", copies=1, **options):
        """The entry is noted before anything is awaited, so calls sent together are expected in the order given."""
        entry = f"{self.entries[0]}.{len(self.entries)}.{label}"
        self.entries.append(entry)
        expected = f"{digest(' '.join(self.entries))} {digest(padding)} 0;" * copies
        result = await self.rollout.call("enter", {"entry": entry, "padding": padding, "copies": copies, **options})
        if result.is_error or result.text != expected:
            self._tally.fail("wrong_results", f"{entry} gave {result.text[:80]!r}, not {expected[:80]!r}")

    async def wait_for_child(self, seconds, timeout):
        """Any such call may time out. One whose child ends may also succeed. No other outcome is right."""
        try:
            result = await self.rollout.call("wait_for_child", {"seconds": seconds}, timeout=timeout)
        except CallTimeout:
            self._tally.played["calls_timed_out"] += 1
            return
        self._tally.played["calls_just_in_time"] += 1
        if seconds == FOR_EVER or result.is_error or result.text != "exit status 0":
            self._tally.fail("wrong_results", f"{self.entries[0]}: a child of {seconds:g}s gave {result.text!r}")

    async def score(self, run_child=False):
        whole, last = digest(" ".join(self.entries)), self.entries[-1]
        expected = {"memory": whole, "ledger": whole, "upload": digest(self._upload), "truth": digest("done" + last)}
        if run_child:
            expected["child_passed"] = 1.0
        scores = await self.rollout.reward("done", last, {"run_child": run_child})
        if scores != expected:
            wrong = {name: scores.get(name) for name in scores | expected if scores.get(name) != expected.get(name)}
            self._tally.fail("wrong_rewards", f"after {last}, these scores were wrong: {wrong}")

    async def read_back(self):
        ledger = await self.rollout.read("ledger")
        if ledger != " ".join(self.entries).encode():
            self._tally.fail("wrong_results", f"{self.entries} were read back as {ledger!r}")
