"""A git checkout of a large project, with a bug for an episode to mend."""

import math
import random
import subprocess
import sysconfig
from pathlib import Path

from chaos.coding.programs import GIT_COMMIT
from support import write_files

MEAN_SIZE, MAX_SIZE, SPREAD = 12_000, 2_000_000, 1.5  # Sizes are log-normal, so half of the files are under 4 KB.
FOLDERS_PER_FILE = 0.28
MODULES, TESTS_PER_MODULE = 10, 20
TESTS = MODULES * TESTS_PER_MODULE


def make(folder, files):
    """Write and commit about this many files. The repository is packed, as after a clone."""
    chance, text = random.Random(1), _source_text()
    folders = [folder / "vendor"]
    for number in range(int(files * FOLDERS_PER_FILE)):
        folders.append(chance.choice(folders) / f"part{number}")
    for number in range(files - 2 * MODULES):
        size = min(int(chance.lognormvariate(math.log(MEAN_SIZE) - SPREAD**2 / 2, SPREAD)), MAX_SIZE)
        start = chance.randrange(len(text) - size)
        parent = folders[number] if number < len(folders) else chance.choice(folders)
        parent.mkdir(parents=True, exist_ok=True)
        (parent / f"file{number}.py").write_bytes(b"# %d\n%s" % (number, text[start : start + size]))
    write_files(folder, _project())
    # No deltas: these files overlap, which those of a real project do not, and the pack would be too small.
    script = f"git init -q -b main; git config gc.auto 0; git add .; {GIT_COMMIT} -m Begin; git repack -qad --window=0"
    subprocess.run(["sh", "-ec", script], cwd=folder, check=True)


def _source_text():
    """Real code, so that the files compress as a project's do."""
    library = Path(sysconfig.get_path("stdlib"))
    return b"".join(file.read_bytes() for file in sorted([*library.glob("*.py"), *library.glob("[a-s]*/*.py")]))


def _project():
    files = {
        ".gitignore": "__pycache__\n.pytest_cache\npackages\nledger\n*.whl\n",
        "pytest.ini": "[pytest]\npythonpath = . packages\ntestpaths = tests\n",
    }
    for number in range(MODULES):
        sign = "+" if number == 0 else "*"
        files[f"shop/prices{number}.py"] = f"""
            import rounding

            def total(count):
                return rounding.down(count {sign} 10, 5)
        """
        tests = (f"def test_{n}():\n    assert total({n}) == {n * 10}\n" for n in range(TESTS_PER_MODULE))
        files[f"tests/test_prices{number}.py"] = "\n".join([f"from shop.prices{number} import total\n", *tests])
    return files
