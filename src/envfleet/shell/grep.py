"""Matches a pattern against files with grep, since Python's `re` cannot be stopped when it backtracks for ever."""

import contextlib
import os
import sys
from pathlib import Path, PurePath

from envfleet.shell import command, programs
from envfleet.shell.output import Output, joined

MAX_SEARCHED = 200_000
_LINUX = sys.platform == "linux"
# Models write \d and lazy quantifiers. GNU grep needs -P for them; the grep of macOS takes them with -E.
MATCHING = ["-HnI", "-P" if _LINUX else "-E", "-e"]
_GREP = ["grep", *MATCHING]
_XARGS = ["xargs", "-0"]
_BYTES = {"LC_ALL": "C"}  # In this locale each byte is a character.
# A byte over 127 that is no part of a UTF-8 character.
NOT_UTF8 = (
    r"(?:[\xC2-\xDF]|\xE0[\xA0-\xBF]|[\xE1-\xEC\xEE\xEF][\x80-\xBF]|\xED[\x80-\x9F]"
    r"|(?:\xF0[\x90-\xBF]|[\xF1-\xF3][\x80-\xBF]|\xF4[\x80-\x8F])[\x80-\xBF])[\x80-\xBF](*SKIP)(*FAIL)|[\x80-\xFF]"
)
LISTING = ["-lsIZP", "-e"]


class Grep:
    """A search for one pattern in a folder. `timeout` is for each run of grep, and `limit` is in bytes of output."""

    def __init__(self, pattern: str, folder: Path, timeout: float, limit: int) -> None:
        """Raises `ValueError` if the pattern is not valid."""
        self._pattern, self._folder, self._timeout, self._limit = pattern, folder, timeout, limit
        complaint = Output(limit)
        if self._run([*_GREP, pattern], [], {}, complaint) > 1:
            raise bad_pattern(str(complaint))

    def matches(self, names: list[bytes]) -> str:
        """The matching lines of these files. Those of files that are not UTF-8 come last."""
        output, others = Output(self._limit), self._not_utf8(names)
        if utf8 := [name for name in names if name not in others]:
            self._run([*_XARGS, *_GREP, self._pattern, "--"], utf8, {}, output)
        if latin1 := [name for name in names if name in others]:
            self._run([*_XARGS, *_GREP, for_latin1(self._pattern), "--"], latin1, _BYTES, output)
        return str(output)

    def _not_utf8(self, names: list[bytes]) -> set[bytes]:
        """The text files in which grep, reading them as UTF-8, would pass over some lines."""
        if not names or not _LINUX:
            return set()
        listed = Output(sum(map(len, names)) + len(names) + self._limit)
        try:
            self._run([*_XARGS, "grep", *LISTING, NOT_UTF8, "--"], names, _BYTES, listed)
        except TimeoutError as error:
            raise without_output(error) from None
        return set(bytes(listed).split(b"\0"))

    def _run(self, program: list[str], names: list[bytes], locale: dict[str, str], output: Output) -> int:
        env = {**os.environ, "PATH": programs.full_path(), **locale}
        return command.run(program, b"\0".join(names), self._folder, env, self._timeout, output)


def is_wanted(name: PurePath, glob: str) -> bool:
    """Whether a file is to be searched."""
    return name.match(glob.removeprefix("**/"))


def bad_pattern(complaint: str) -> ValueError:
    """The error of a search whose pattern grep refused."""
    return ValueError(f"The pattern is not valid. {complaint.strip()}")


def without_output(error: TimeoutError) -> TimeoutError:
    """The timeout of a step whose output is not for the model, such as a list of names."""
    return TimeoutError(str(error).rpartition("\n")[2])


def searched(matches: str, files: int) -> str:
    """What `search` says, having looked in this many files."""
    partial = f"[only the first {MAX_SEARCHED} files were searched]" if files == MAX_SEARCHED else ""
    return joined(matches or "[no matches]", partial)


def for_latin1(pattern: str) -> str:
    """The pattern in Latin-1 or UTF-8, since a file may mix the two."""
    if not pattern.isascii():
        with contextlib.suppress(UnicodeEncodeError):
            return os.fsdecode(b"(?|%b|%b)" % (pattern.encode("latin-1"), pattern.encode()))
    return pattern
