"""The text of a tool's result."""


class Output:
    """The start and the end of a stream, in bounded memory. The end is where a failing build says why."""

    def __init__(self, limit: int, kept: bytes = b"", dropped: int = 0) -> None:
        self.limit, self.kept, self.dropped = limit, bytearray(kept), dropped

    def copy(self) -> "Output":
        """One that holds the same."""
        return Output(self.limit, bytes(self.kept), self.dropped)

    def add(self, data: bytes) -> None:
        """Take more of the stream, and drop from its middle what is over the limit."""
        self.kept += data
        excess = max(len(self.kept) - self.limit, 0)
        del self.kept[self.limit // 2 : self.limit // 2 + excess]
        self.dropped += excess

    def __bytes__(self) -> bytes:
        gap = f"\n[output limit reached: {self.dropped} bytes left out]\n".encode() if self.dropped else b""
        return bytes(self.kept[: self.limit // 2] + gap + self.kept[self.limit // 2 :])

    def __str__(self) -> str:
        return bytes(self).decode(errors="replace")


def ending(code: int) -> str:
    """What a result says of an exit code. A negative one is a signal's number."""
    if code < 0:
        return f"[killed by signal {-code}]"
    return f"[exit code {code}]" if code else ""


def timed_out(timeout: float, all_killed: bool) -> str:
    """What a result says of a command that ran past its time."""
    fate = "was killed" if all_killed else "some of its processes could not be killed"
    return f"[timed out after {timeout:g}s, and {fate}]"


def joined(*parts: str) -> str:
    """The parts that are not empty, each beginning a line."""
    *leading, last = [part for part in parts if part] or [""]
    return "".join(part.removesuffix("\n") + "\n" for part in leading) + last


def encode(text: str) -> bytes:
    """The model's text as UTF-8. Half of a surrogate pair is written as an escape."""
    return text.encode(errors="backslashreplace")
