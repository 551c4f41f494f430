"""What a rollout's code may have set for its whole process."""

import os
import random
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from envfleet.errors import Unsaveable


class Settings(NamedTuple):
    """A process's settings. `folder` is relative to the workspace if it is in the box's folder.

    `variables` are those that have changed, with None for one that is unset. `import_path` is None if that has not.
    """

    folder: str
    umask: int
    variables: dict[str, str | None]
    import_path: list[str] | None


class Process:
    """This process, as it differs from how it is now. `variables` gives its environment without the import guard's."""

    def __init__(self, variables: Callable[[], Mapping[str, str]]) -> None:
        self._variables = variables
        self._first_variables, self._first_import_path = dict(variables()), list(sys.path)

    def changed_variables(self) -> dict[str, str | None]:
        """The variables of its environment that have been set or unset."""
        now = self._variables()
        return {name: now.get(name) for name, _ in sorted(self._first_variables.items() ^ now.items())}

    def settings(self, workspace: str, box_folder: str | None) -> Settings:
        """Its settings now. `box_folder` is the box's folder on the node, where no sandbox hides that."""
        try:
            folder = os.getcwd()
        except FileNotFoundError:
            raise Unsaveable("its working folder has been removed") from None
        if box_folder is not None and f"{folder}/".startswith(f"{os.path.realpath(box_folder)}/"):
            folder = os.path.relpath(folder, os.path.realpath(workspace))
        os.umask(umask := os.umask(0o022))
        import_path = None if sys.path == self._first_import_path else list(sys.path)
        return Settings(folder, umask, self.changed_variables(), import_path)


def apply(settings: Settings, workspace: str) -> None:
    """Give this process these settings."""
    os.chdir(os.path.join(workspace, settings.folder))
    os.umask(settings.umask)
    for name, value in settings.variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    if settings.import_path is not None:
        sys.path[:] = settings.import_path


def random_states() -> dict[str, Any]:
    """The states of the global random generators, by their modules."""
    states = {"random": random.getstate()}
    if (numpys := sys.modules.get("numpy.random")) is not None:
        states["numpy.random"] = numpys.get_state(legacy=False)
    return states


def set_random_states(states: Mapping[str, Any]) -> None:
    """Undo all that has been drawn since `random_states` gave these."""
    if "numpy.random" in states:
        __import__("numpy.random").random.set_state(states["numpy.random"])
    random.setstate(states["random"])
