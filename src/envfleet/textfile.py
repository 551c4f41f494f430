"""Text files as people save them."""

import codecs
from pathlib import Path

from envfleet.errors import SpecError

# UTF-32 comes first, since its little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: str | Path) -> str:
    """The text of a UTF-8, UTF-16 or UTF-32 file, with no byte-order mark and every line ending made `\\n`."""
    try:
        data = Path(path).read_bytes()
    except FileNotFoundError:
        raise SpecError(f"{path} does not exist.", hint="Check the path.") from None
    except OSError as error:
        raise SpecError(f"{path} cannot be read: {error.strerror}.") from None
    encoding = _encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SpecError(f"{path}:{line}: this is not {encoding.upper()} text.", hint="Save it as UTF-8.") from None
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows by the zero byte beside the first character, which is ASCII in our formats.
    if data[:2].count(0) == 1 and len(data) % 2 == 0:
        return "utf-16-be" if data[0] == 0 else "utf-16-le"
    return "utf-8"
