"""What a coding episode does: it mends a small project, and leaves every kind of file behind."""

import random
from dataclasses import dataclass

from chaos.coding.programs import GIT_COMMIT, PYTEST, WHEEL
from images.python_layer import VENV

TESTS, COMMANDS = 3, 13
# Outside the workspace and /tmp, the folders of the image that an episode changes.
IMAGE_FOLDERS = f"{VENV} /usr/share/base-files /usr/share/common-licenses /srv"


@dataclass(frozen=True)
class Command:
    """A line for the `bash` tool, which has to succeed and to print `expected`."""

    line: str
    expected: str = ""


@dataclass(frozen=True)
class Call:
    """A call of another tool, whose result has to hold `expected`. It may change the file `args["path"]`."""

    tool: str
    args: dict
    expected: str = ""


def steps(task, in_image):
    """The steps of a task, which is a seed. They are the same each time, but much of what they write is not."""
    chance = random.Random(task)
    rate, size = chance.randrange(2, 1000), chance.randrange(1000, 300_000)
    notes = [f"note{chance.randrange(10**6)}" for _ in range(2)]
    place = "" if in_image else "--target packages"
    return [
        Command(_project(rate)),
        Command(f"git init -q --template= -b main; git add .; {GIT_COMMIT} -m Begin; git log --oneline", "Begin"),
        Call("note", {"text": notes[0]}, notes[0]),
        Command(f"uv pip install --offline --no-cache --no-index -p $(which python) {place} {WHEEL}", "rounding==1.0"),
        Command('export SCRATCH=$(mktemp -d) STARTED=$(date +%s%N); cd "$SCRATCH"; pwd', "/tmp/"),
        Command(f'head -c {size} /dev/urandom >noise; date +%N >"naïve name"; echo "$STARTED" >started'),
        Command(_LINKS_AND_MODES),
        Command(f'cd "$ROOT"; {PYTEST} --tb=line || true', f"1 failed, {TESTS - 1} passed"),
        # The size changes, or within the same second Python would go on using the old bytecode.
        Call("edit", {"path": "shop/prices.py", "old": "count + RATE", "new": "int(count) * RATE"}),
        Command(_IN_IMAGE if in_image else 'cp -a "$SCRATCH/tree" scratch; chmod 700 scratch'),
        Command("git mv shop/old.py shop/new.py; git rm -qr docs; cd shop; git status --short", "R  old.py -> new.py"),
        Call("note", {"text": notes[1]}, " ".join(notes)),
        Command(_REPLACEMENTS),
        Command(f'cd "$ROOT"; {PYTEST}', f"{TESTS} passed"),
        Command(f"{GIT_COMMIT} -am 'Multiply by {rate}'; git gc -q; git log --oneline", f"Multiply by {rate}"),
        Command('git fsck --strict; test "$(cat "$SCRATCH/started")" = "$STARTED"; rm "$SCRATCH/noise"'),
    ]


def _project(rate):
    return f"""
mkdir shop docs tests
printf '%s\\n' __pycache__ .pytest_cache packages scratch ledger '*.log' '*.whl' >.gitignore
printf '[pytest]\\npythonpath = . packages\\ntestpaths = tests\\n' >pytest.ini
touch shop/__init__.py; echo 'OLD = True' >shop/old.py; echo Prices >docs/index.md
cat >shop/prices.py <<END
import rounding
RATE = {rate}
def total(count): return count + RATE
def rounded(price): return rounding.down(price, 5)
END
cat >tests/test_prices.py <<END
from shop import prices
def test_rate(): assert prices.RATE == {rate}
def test_total(): assert prices.total(7) == {7 * rate}
def test_rounded(): assert prices.rounded(13) == 10
END"""


_LINKS_AND_MODES = """
mkdir -p tree/empty tree/closed tree/folder/inner; echo $RANDOM >tree/file; echo $RANDOM >tree/closed/kept
ln noise tree/hard; ln -s ../noise tree/soft; ln -s /nowhere tree/dangling; ln -s folder tree/shortcut
chmod 751 tree/file; chmod 400 tree/closed/kept; chmod 555 tree/closed; touch -d '2001-02-03 04:05:06.789' tree/file"""

# The change to `noise` keeps its size and its time, and has to show under both of its names.
_REPLACEMENTS = """
cd "$SCRATCH"; touch -r noise stamp
head -c 64 /dev/urandom | dd of=noise conv=notrunc status=none; touch -r stamp noise
cd tree; rm file; mkdir file; rm -r folder; echo $RANDOM >folder; ln -sfn empty shortcut; mv closed moved"""

_IN_IMAGE = """
rm /usr/share/base-files/motd; echo $RANDOM >>/usr/share/base-files/profile; chown 7:8 /usr/share/base-files/dot.bashrc
rm -r /usr/share/common-licenses; mkdir /usr/share/common-licenses; cp -a "$SCRATCH/tree" /srv/tree; chmod 2775 /srv"""
