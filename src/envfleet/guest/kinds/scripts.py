"""Runs the user's files, and says what is missing when one cannot be run."""

import contextlib
import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from envfleet.errors import SpecError


@contextlib.contextmanager
def naming_missing_modules(hint: str = "Add its package to the environment's requirements.") -> Iterator[None]:
    """Turn a failed import in the block into a SpecError that names the module."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise SpecError(f"The environment needs the module {error.name!r}, which is missing.", hint=hint) from error


def search_first(folder: Path) -> None:
    """Put a folder at the front of the import path, unless it is already on it."""
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))


def run(script: Path) -> ModuleType:
    """Import the file under its own name, with its neighbours importable."""
    search_first(script.parent)
    spec = importlib.util.spec_from_file_location(script.stem, script)
    assert spec and spec.loader
    module = sys.modules[script.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def require_python(made_by: str) -> None:
    """Raise SpecError if a bundle was made by another version of Python than this one."""
    running = f"{sys.version_info.major}.{sys.version_info.minor}"
    if made_by not in (running, "unknown"):
        raise SpecError(
            f"The bundle was made by Python {made_by}, but its virtualenv has Python {running}.",
            hint=f"Let the folder use Python {made_by}, or bundle the class again with Python {running}.",
        )
