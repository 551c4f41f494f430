"""Plain output for terminals and pipes."""

import re
from collections.abc import Container, Sequence

from envfleet.cost.money import dollars

__all__ = ["counted", "dollars", "harmless", "table"]

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def harmless(text: str) -> str:
    """The text with control characters escaped. Tool output is the model's, and must not drive a terminal."""
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text.replace("\r\n", "\n"))


def table(titles: Sequence[str], rows: Sequence[Sequence[object]], *, right: Container[str] = ()) -> str:
    """Indented columns with no borders, a line for each row. Those whose title is in `right` are aligned right."""
    columns = []
    for title, *values in zip(titles, *rows, strict=True):
        cells = [str(cell) for cell in (title, *values)]
        width = max(map(len, cells))
        columns.append([cell.rjust(width) if title in right else cell.ljust(width) for cell in cells])
    return "\n".join("  " + "  ".join(row).rstrip() for row in zip(*columns, strict=True))


def counted(count: int, noun: str) -> str:
    """A count and its noun, such as "1 node" or "2,000 slots"."""
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun}s"
