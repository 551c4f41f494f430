"""A layer that adds this machine's Python and git to `bases.debian`. Installing Debian's takes far longer."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from pathlib import Path

from support import peer_python

VENV = "/opt/venv"
PATH = f"{VENV}/bin:/usr/local/bin:/usr/bin:/bin"
_LIBRARY = f"lib/python{sys.version_info.major}.{sys.version_info.minor}"
_UNUSED = re.compile(r"/(site-packages|test|idlelib|tkinter|config-[^/]*|_tkinter[^/]*|[^/]*\.opt-\d\.pyc)$")
# The base has these, and they have to match its loader.
_GLIBC = re.compile(r"lib(c|m|dl|rt|pthread|util|resolv)\.so")


def tools_venv():
    """A virtualenv on this machine, with pytest, pip and uv."""
    return peer_python("coding", "pytest", "pip", "uv", "--compile-bytecode").parents[1]


def write(target):
    """Write the layer as a tar file. Its `python` is that of a virtualenv, `VENV`, which can import the tools."""
    python, git = os.path.realpath(sys.executable), shutil.which("git")
    standard = Path(sysconfig.get_path("stdlib"))
    modules = [file for file in standard.glob("lib-dynload/*.so") if not _UNUSED.search(str(file))]
    with tarfile.open(target, "w") as tar, tempfile.TemporaryDirectory() as scratch:
        tar.add(python, "opt/python/bin/python")
        tar.add(standard, f"opt/python/{_LIBRARY}", filter=lambda entry: None if _UNUSED.search(entry.name) else entry)
        tar.add(tools_venv() / _LIBRARY / "site-packages", "opt/tools")
        tar.add(tools_venv() / "bin" / "uv", "usr/local/bin/uv")
        tar.add(os.path.realpath(git), "usr/bin/git")
        for library in _libraries([python, git, *modules]):
            tar.add(os.path.realpath(library), f"usr/lib/{os.path.basename(library)}")
        tar.add(_new_venv(Path(scratch, "venv")), VENV.lstrip("/"))


def _libraries(programs):
    listed = subprocess.run(["ldd", *programs], capture_output=True, text=True).stdout
    return sorted({path for path in re.findall(r"=> (/\S+)", listed) if not _GLIBC.search(path)})


def _new_venv(folder):
    (folder / _LIBRARY / "site-packages").mkdir(parents=True)
    (folder / _LIBRARY / "site-packages" / "tools.pth").write_text("/opt/tools\n")
    (folder / "pyvenv.cfg").write_text("home = /opt/python/bin\n")
    (folder / "bin").mkdir()
    (folder / "bin" / "python").symlink_to("/opt/python/bin/python")
    return folder
