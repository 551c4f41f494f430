"""The four file tools in an image box. The kit's programs do the work there, so the box's user and mounts apply."""

import asyncio
import errno
import io
import itertools
import os
import posixpath
import shlex
from collections import defaultdict
from pathlib import PurePosixPath

from envfleet.runtimes.image import kit, tools_run
from envfleet.runtimes.image.box import ImageBox
from envfleet.shell import files, grep
from envfleet.shell.output import Output, encode, ending, joined

MAX_LISTING = 32 * 2**20  # The names of the files under the path of one search.
MAX_ARGUMENT = 16_000  # A path or a pattern, in bytes. With its escapes it must fit in an argument.
_MAX_LINE_NUMBER = 2**62
# The image's own settings are not for the kit's programs. In this locale errors are in English, and a byte is a byte.
_VARIABLES = {"LC_ALL": "C", "LD_PRELOAD": "", "LD_AUDIT": ""}
_AS_UTF8 = "(*UTF)"  # Has grep read UTF-8 with no locale, which an image may lack.
_ERRORS = {os.strerror(number): number for number in errno.errorcode}

# Scripts for the kit's bash. In each, $1 is a path.
_IS_FOLDER, _IS_SPECIAL, _IS_NOT_TEXT = 90, 91, 92
_PROGRAMS = "".join(
    f'{name}() {{ {shlex.join(kit.command(name))} "$@"; }}\n'
    for name in ("cat", "cut", "find", "grep", "head", "mkdir", "tail", "xargs")
)
_IS_FILE = f"[[ ! -d $1 ]] || exit {_IS_FOLDER}; [[ ! -e $1 || -f $1 ]] || exit {_IS_SPECIAL}"
# The lines from number $2 on, each cut at $3 bytes, and $4 bytes in all. `read` stops early only at a NUL.
_READ = f"""{_IS_FILE}; : <"$1" || exit
IFS= read -r -d '' -n {files.TEXT_SAMPLE} start <"$1" && ((${{#start}} < {files.TEXT_SAMPLE})) && exit {_IS_NOT_TEXT}
tail -n "+$2" <"$1" | cut -b "1-$3" | head -c "$4"
"""
_READ_START = f'{_IS_FILE}; head -c "$2" <"$1"'
_WRITE = f'{_IS_FILE}; [[ -e ${{1%/*}}/. ]] || mkdir -p "${{1%/*}}" || exit; cat >"$1"'
_SKIPPED = " -o ".join(
    [
        *(f"-name {name}" for name in sorted(files.UNSEARCHED)),
        *(f"-path {path}" for path in ("/proc", "/sys", "/dev", kit.PLACE)),
    ]
)
_LIST = f"""if [[ -f $1 ]]; then printf '%s\\0' "$1"; elif [[ ! -e $1 ]]; then : <"$1"; else
find -H "$1" -mindepth 1 -type d '(' {_SKIPPED} ')' -prune -o -type f -print0 2>/dev/null | head -c "$2"; fi"""
# $2 is a pattern with escapes, and the rest are options.
_GREP = f"""cd "$1" 2>/dev/null; printf -v pattern %b "$2"
xargs -0 {shlex.join(kit.command("grep"))} "${{@:3}}" "$pattern" --"""


class BoxFileTools:
    """The file tools of one box, with the limits of one call. `timeout` is for each step, and `limit` is in bytes."""

    def __init__(self, box: ImageBox, timeout: float, limit: int) -> None:
        self._box, self._timeout, self._limit = box, timeout, limit

    async def read(self, path: str, offset: int = 1, limit: int = 2000) -> str:
        """As `ShellTools.read`."""
        files.check_range(offset, limit)
        longest = self._limit + 1
        enough = 2 * (longest + 1)  # For all the lines that fit, and one that does not.
        data = await self._use(path, _READ, min(offset, _MAX_LINE_NUMBER), longest, enough, limit=enough)
        return files.numbered(files.lines(io.BytesIO(data), longest), offset, limit, self._limit)

    async def write(self, path: str, content: str) -> str:
        """As `ShellTools.write`."""
        data = encode(content)
        await self._use(path, _WRITE, given=data)
        return files.wrote(path, len(data))

    async def edit(self, path: str, old: str, new: str, replace_all: bool = False) -> str:
        """As `ShellTools.edit`."""
        files.check_old(old)
        data = await self._use(path, _READ_START, files.MAX_EDITED + 1, limit=files.MAX_EDITED + 1)
        files.check_edited_size(path, len(data))
        data, text = await asyncio.to_thread(files.edited, path, data, old, new, replace_all)
        await self._use(path, _WRITE, given=data)
        return text

    async def search(self, pattern: str, path: str = ".", glob: str = "*") -> str:
        """As `ShellTools.search`. Files outside the workspace are named by their absolute paths."""
        pattern = _as_argument(pattern)
        listing = await self._use(path, _LIST, MAX_LISTING, limit=MAX_LISTING)
        tried = await self._run('grep "$@"', [*grep.MATCHING, _AS_UTF8 + pattern], b"", Output(0))
        if tried.code > 1:
            raise grep.bad_pattern(tried.complaint)
        names = await asyncio.to_thread(to_search, listing, self._box.workspace, glob)
        output, others = Output(self._limit), await self._not_utf8(names)
        if utf8 := [name for name in names if name not in others]:
            output.add(await self._grep(grep.MATCHING, _AS_UTF8 + pattern, utf8, output))
        if latin1 := [name for name in names if name in others]:
            output.add(await self._grep(grep.MATCHING, grep.for_latin1(pattern), latin1, output))
        unlisted = f"[only the first {MAX_LISTING >> 20} MiB of file names were listed]"
        return joined(grep.searched(str(output), len(names)), unlisted if len(listing) >= MAX_LISTING else "")

    async def _not_utf8(self, names: list[bytes]) -> set[bytes]:
        listed = Output(MAX_LISTING)
        try:
            if names:
                await self._grep(grep.LISTING, grep.NOT_UTF8, names, listed)
        except TimeoutError as error:
            raise grep.without_output(error) from None
        return set(bytes(listed).split(b"\0"))

    async def _grep(self, options: list[str], pattern: str, names: list[bytes], output: Output) -> bytes:
        """Run grep on these files, and give what it complained of."""
        ran = await self._run(_GREP, [self._box.workspace, _escaped(pattern), *options], b"\0".join(names), output)
        return ran.complaint.encode()

    async def _use(self, path: str, script: str, *numbers: int, given: bytes = b"", limit: int = 0) -> bytes:
        """What a script prints, given a path and numbers. Raises the error that it met with that path."""
        output, full = Output(limit), posixpath.join(self._box.workspace, _as_argument(path))
        try:
            code, complaint = await self._run(script, [full, *map(str, numbers)], given, output)
        except TimeoutError as error:
            raise grep.without_output(error) from None
        if code in (_IS_FOLDER, _IS_SPECIAL):
            raise files.not_a_file(path, code == _IS_FOLDER)
        if code == _IS_NOT_TEXT:
            raise files.not_text(path)
        with files.as_named(path):
            if (cause := complaint.strip().rpartition(": ")[2]) in _ERRORS:
                raise OSError(_ERRORS[cause], cause)
        if code:
            raise OSError(joined(f"{path}: {complaint}", ending(code)))
        return bytes(output)

    async def _run(self, script: str, args: list[str], given: bytes, output: Output) -> tools_run.Ran:
        argv = [*kit.command("bash"), "-p", "-c", _PROGRAMS + script, "bash", *args]  # With -p it reads no BASH_ENV.
        ran = await tools_run.run(self._box, argv, given, self._timeout, output, _VARIABLES)
        return ran._replace(complaint=ran.complaint.replace(f"{kit.PLACE}/bin/", ""))


def to_search(listing: bytes, workspace: str, glob: str) -> list[bytes]:
    """Of the absolute paths that `find` printed, those to search, in the order and by the names of `ShellTools`."""
    inside = os.fsencode(workspace).rstrip(b"/") + b"/"
    folders: defaultdict[bytes, list[bytes]] = defaultdict(list)
    for path in listing.split(b"\0")[:-1]:
        name = posixpath.normpath(path).removeprefix(inside)
        folders[posixpath.dirname(name)].append(name)
    names = (name for folder in sorted(folders, key=lambda each: each.split(b"/")) for name in sorted(folders[folder]))
    wanted = (name for name in names if glob == "*" or grep.is_wanted(PurePosixPath(os.fsdecode(name)), glob))
    return list(itertools.islice(wanted, grep.MAX_SEARCHED))


def _as_argument(text: str) -> str:
    data = encode(text)
    if b"\0" in data or len(data) > MAX_ARGUMENT:
        raise ValueError(f"A path or a pattern must hold no NUL, and at most {MAX_ARGUMENT:,} bytes.")
    return data.decode()


def _escaped(pattern: str) -> str:
    """A pattern for `printf %b`. It may hold any bytes, and crun is given its arguments as JSON."""
    return os.fsencode(pattern).replace(b"\\", b"\\\\").decode("ascii", errors="backslashreplace")
