"""What a build says as it goes, with the values of secrets taken out. Pure."""

import re
from collections.abc import Callable, Iterable

MAX_LINE = 200
_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f]")


def silent(line: str) -> None:
    """Show a line to nobody."""


class Progress:
    """Passes a build's lines to `show`, each short, printable, and different from the one before."""

    def __init__(self, show: Callable[[str], None] = silent, secrets: Iterable[str] = ()) -> None:
        self._show, self._latest = show, ""
        # Output is shown a line at a time, so each line of a secret is one too. The longest go first.
        lines = {line.strip() for secret in secrets for line in secret.splitlines()} - {""}
        self._secrets = sorted(lines, key=len, reverse=True)

    def say(self, line: str) -> None:
        """Show a line."""
        line = self.without_secrets(_TERMINAL_CODES.sub("", line)).strip()[:MAX_LINE]
        if line != self._latest:
            self._latest = line
            self._show(line)

    def without_secrets(self, text: str) -> str:
        """The text, with a mark in place of each secret."""
        for secret in self._secrets:
            text = text.replace(secret, "[secret]")
        return text

    def copied_to(self, other: Callable[[str], None]) -> "Progress":
        """A `Progress` whose lines go to `other` as well."""

        def show(line: str) -> None:
            other(line)
            self._show(line)

        return Progress(show, self._secrets)


def last_line(output: bytes, cut: bool) -> str:
    """The last line with text in the end of some output. Only a whole line counts, since a part may split a secret."""
    lines = re.split(r"[\r\n]", output.decode(errors="replace"))[1 if cut else 0 : -1]
    return next((line.strip() for line in reversed(lines) if line.strip()), "")
