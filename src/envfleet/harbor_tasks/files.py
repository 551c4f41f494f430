"""A task's tests and solution as they reach a box, and the digest of its folder. All of this blocks."""

import codecs
import os
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path

from pathspec import GitIgnoreSpec

from envfleet import exact_copy
from envfleet.errors import SpecError
from envfleet.harbor_tasks.listing import PARTS, status_of
from envfleet.harbor_tasks.settings import read_small_text

IGNORE_FILE = ".harborignore"
MAX_FILES = 200_000
MAX_DEPTH = 64

_Rules = list[tuple[Path, GitIgnoreSpec]]


def selected(folder: Path, allowed: Path) -> list[Path]:
    """What a box gets of `tests` or `solution`, each folder before its contents. No link may lead out of `allowed`."""
    found = []
    for path in _walk(folder, (Path(os.path.realpath(folder)), allowed), [], ()):
        found.append(path.relative_to(folder))
        if len(found) > MAX_FILES:
            raise SpecError(f"{folder.name}/ holds over {MAX_FILES:,} files.", hint=f"List some in {IGNORE_FILE}.")
    return found


def copy_with_script(folder: Path, names: list[Path], script: str, target: Path) -> None:
    """Copy the selected files so that every user can read them, and run the one that is `script`."""
    target.mkdir(parents=True)
    target.chmod(0o755)
    for name in names:
        source, copy = folder / name, target / name
        if source.is_dir():
            copy.mkdir()
        else:
            shutil.copyfile(source, copy)
        copy.chmod(0o755 if source.stat().st_mode & stat.S_IXUSR else 0o644)
    text = (target / script).read_bytes().removeprefix(codecs.BOM_UTF8)
    if text.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # As Windows PowerShell's `>` writes it.
        text = text.decode("utf-16", errors="replace").encode()
    if text.partition(b"\n")[0].endswith(b"\r"):  # As Git checks it out on Windows. No shell could run it.
        text = text.replace(b"\r\n", b"\n")
    (target / script).write_bytes(text)
    (target / script).chmod(0o755)


def digest_of(folder: Path, top: Path) -> str:
    """A digest of the names, contents, links and modes of a task in the set `top`. Its own name does not count."""
    entries: list[exact_copy.Entry] = []
    # Only these, since a results file may well be written into the folder of a single task.
    for name in PARTS:
        if (part := folder / name).exists():
            entries += exact_copy.walk(str(part), name, status_of(part, top))
    return exact_copy.digest(entries)[:20]


def _walk(folder: Path, allowed: tuple[Path, ...], rules: _Rules, above: tuple[str, ...]) -> Iterator[Path]:
    real = os.path.realpath(folder)
    if real in above or len(above) > MAX_DEPTH:
        raise SpecError(f"{folder} is a link to a folder above it, or is over {MAX_DEPTH} folders deep.")
    if (folder / IGNORE_FILE).is_file():
        rules = [*rules, (folder, _patterns(folder / IGNORE_FILE))]
    for path in sorted(folder.iterdir()):
        if path.name == IGNORE_FILE or _is_ignored(path, rules):
            continue
        if path.is_symlink() and not any(Path(os.path.realpath(path)).is_relative_to(each) for each in allowed):
            raise SpecError(f"{path} is a link that leads out of the task.", hint="Put a copy there.")
        if path.is_dir():
            yield path
            yield from _walk(path, allowed, rules, (*above, real))
        elif path.is_file():
            yield path


def _patterns(file: Path) -> GitIgnoreSpec:
    try:
        return GitIgnoreSpec.from_lines(read_small_text(file).splitlines())
    except ValueError as error:
        raise SpecError(f"{file} has a pattern that Git would not take: {error}.") from None


def _is_ignored(path: Path, rules: _Rules) -> bool:
    """The nearest file that has a matching pattern decides."""
    for base, patterns in reversed(rules):
        name = path.relative_to(base).as_posix() + ("/" if path.is_dir() else "")
        if (ignored := patterns.check_file(name).include) is not None:
            return ignored
    return False
