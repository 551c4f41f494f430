"""The environment that the chaos run plays."""

import hashlib
import os
import secrets
import subprocess
import time

import envfleet

FOR_EVER = 86400
ENDLESS_CHILD = ["sleep", str(FOR_EVER)]


def digest(text):
    return int(hashlib.sha256(text.encode()).hexdigest()[:12], 16)


def run_short_child():
    """The exit status of a child that lives long enough to be hit by a kill meant for an earlier call."""
    return subprocess.run(["sleep", "0.05"]).returncode


class Ledger(envfleet.Environment):
    """A list of entries, kept in memory and on disk. Every result and reward depends on all the entries so far."""

    def setup(self, task):
        self.entries = [task["first"]]
        (self.workspace / "ledger").write_text(task["first"])
        # New in each replay, so the journal can tell a replayed call from one that was applied twice.
        self.instance = secrets.token_hex(8)

    @envfleet.tool
    def enter(
        self,
        entry: str,
        pause: float = 0,
        leave_child: bool = False,
        run_child: bool = False,
        padding: str = "",
        copies: int = 1,
    ) -> str:
        """Add an entry to the ledger. `padding` makes the request large, and `copies` the result."""
        with open(os.environ["JOURNAL"], "w") as journal:
            journal.write(f"{entry} {self.instance}\n")
        self.entries.append(entry)
        time.sleep(pause)
        with open(self.workspace / "ledger", "a") as ledger:
            ledger.write(" " + entry)
        if leave_child:
            subprocess.Popen(ENDLESS_CHILD)
        status = run_short_child() if run_child else 0
        return f"{digest(' '.join(self.entries))} {digest(padding)} {status};" * copies

    @envfleet.tool
    def wait_for_child(self, seconds: float) -> str:
        """Run a child for this long. The ledger stays the same, whether or not the call times out."""
        return f"exit status {subprocess.run(['sleep', f'{seconds:g}']).returncode}"

    def reward(self, completion, ground_truth, run_child=False, **extra):
        scores = {name: digest((self.workspace / name).read_text()) for name in ("ledger", "upload")}
        scores |= {"memory": digest(" ".join(self.entries)), "truth": digest(completion + ground_truth)}
        if run_child:
            scores["child_passed"] = float(run_short_child() == 0)
        return scores
