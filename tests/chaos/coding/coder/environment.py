"""The environment of the coding episodes."""

import hashlib
import re
import secrets

import envfleet


def digest(text):
    return int(hashlib.sha256(text.encode()).hexdigest()[:12], 16)


class Coder(envfleet.ShellTools, envfleet.Environment):
    """A lasting shell, and notes that only the class holds. Its reward depends on both, and on the repository."""

    shell_lasting = True
    shell_max_output = 500_000

    def setup(self, task):
        self.notes = []
        # Another `setup` would make another key, so the pair shows that the files and the attributes belong together.
        self.key = secrets.token_hex(8)
        (self.workspace / "ledger").write_text(self.key)  # The leak check finds workspaces by this name.

    @envfleet.tool
    def note(self, text: str) -> str:
        """Keep a note, and give all of them so far."""
        self.notes.append(text)
        return " ".join(self.notes)

    def reward(self, completion, ground_truth, **extra):
        passed = re.search(r"(\d+) passed", self.bash(ground_truth))
        return {
            "passed": int(passed[1]) if passed else 0,
            "history": digest(self.bash("git log --format='%T %s'; git status --short")),
            "commands": digest(self.bash("cat commands.log")),
            "notes": digest(" ".join(self.notes)),
            "key": float((self.workspace / "ledger").read_text() == self.key),
        }
