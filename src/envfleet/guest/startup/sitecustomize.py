"""Keeps the model's files from taking the place of libraries, in a Python that a reward starts.

It runs in whichever Python that is, from 3.7 on, so it imports only what is loaded at that point anyway.
"""

import os
import sys

# This is importlib.machinery, without the cost of importing importlib.
from _frozen_importlib_external import PathFinder

_HERE = os.path.dirname(os.path.abspath(__file__))
_STANDARD = getattr(sys, "stdlib_module_names", ("msvcrt",))  # Before 3.10, only the one that `subprocess` tries.


class LibrariesFirst:
    """An import finder that searches the model's folders last, and never for the standard library's names."""

    def __init__(self) -> None:
        models = os.environ.get("ENVFLEET_MODEL_FOLDERS", "").split(os.pathsep)
        self._models = [os.path.realpath(folder) for folder in models if folder]
        self._authors = os.environ.get("ENVFLEET_AUTHOR_FOLDER", "")
        self._at_start = list(sys.path)  # With what PYTHONPATH names, which is the author's choice.
        self._moved = bool(getattr(sys.flags, "safe_path", sys.flags.isolated))

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        """Find a module of the standard library, and leave any other to Python."""
        if not self._moved:
            self._move_first_entry()
        if path is not None or name not in _STANDARD:
            return None
        # pytest puts the tests' folder first again, and some of these modules exist only on other systems.
        found = PathFinder.find_spec(name, [entry for entry in sys.path if not self._is_models(entry)])
        if found is None and PathFinder.find_spec(name) is not None:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        return found

    def _move_first_entry(self) -> None:
        """Python adds the script's folder, or the working one, after this file has run and before the next import."""
        place = sys.path.index(self._at_start[0]) if self._at_start[0] in sys.path else 0
        if place:
            self._moved = True
            if self._is_models(sys.path[place - 1]):
                sys.path.append(sys.path.pop(place - 1))

    def _is_models(self, entry: object) -> bool:
        if entry in self._at_start or not isinstance(entry, str):
            return False
        try:
            real = os.path.realpath(entry) + "/"
        except OSError:  # The working folder is gone.
            return False
        return any(real.startswith(f"{each}/") for each in self._models) and not real.startswith(f"{self._authors}/")


def _start() -> None:
    sys.path[:] = [entry for entry in sys.path if entry != _HERE]
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)  # The system's or a package's own, which this one hides.
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)
        finder = LibrariesFirst()
        sys.meta_path.insert(sys.meta_path.index(PathFinder), finder)  # type: ignore[arg-type]


if __name__ == "sitecustomize":
    _start()
