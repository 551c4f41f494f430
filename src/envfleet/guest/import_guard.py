"""Sets the variables by which a Python that a reward starts runs startup/sitecustomize.py. Tools' do not."""

import functools
import os
import subprocess
from collections.abc import Callable, Mapping
from typing import Any

_STARTUP = os.path.join(os.path.dirname(__file__), "startup")
_POSITION_OF_ENV = 10  # Among the arguments of Popen.


class ImportGuard:
    """The guard of one server. `folder` is the environment's. `for_model` says if the caller is a tool or a setup."""

    def __init__(self, folder: str, for_model: Callable[[], bool]) -> None:
        self._folder, self._for_model = folder, for_model
        self._added: dict[str, str] = {}
        self._wrapped = False
        self.on = False

    def turn_on(self, workspace: str) -> None:
        """From now on, guard what this process starts against the files in this folder and in /tmp."""
        if self.on:
            return
        temporary = ["/tmp"]
        if (own := os.environ.get("TMPDIR")) and own == os.environ.get("HOME"):
            temporary.append(own)  # A box that is confined with no sandbox has this in place of /tmp.
        self._added = {
            "ENVFLEET_STARTUP": _STARTUP,
            "ENVFLEET_MODEL_FOLDERS": os.pathsep.join((workspace, *temporary)),
            "ENVFLEET_AUTHOR_FOLDER": self._folder,
        }
        if os.environ.get("HOME") in temporary and "PYTHONNOUSERSITE" not in os.environ:
            self._added["PYTHONNOUSERSITE"] = "1"
        os.environ.update(self._added, PYTHONPATH=os.pathsep.join([_STARTUP, *_python_path(os.environ)]))
        self.on = True
        if not self._wrapped:
            self._wrapped = True
            self._wrap_popen()

    def turn_off(self) -> None:
        """Undo `turn_on`."""
        _set_variables(self._ordinary(os.environ))
        self.on = False

    def ordinary_variables(self) -> dict[str, str]:
        """This process's variables, as they are while the guard is off."""
        return self._ordinary(os.environ) if self.on else dict(os.environ)

    def _guarded(self, variables: Mapping[Any, Any]) -> dict[Any, Any]:
        rest = self._ordinary(variables)
        return rest | self._added | {"PYTHONPATH": os.pathsep.join([_STARTUP, *_python_path(rest)])}

    def _ordinary(self, variables: Mapping[Any, Any]) -> dict[Any, Any]:
        rest = {name: value for name, value in variables.items() if name not in self._added}
        if _STARTUP in (entries := _python_path(rest)):
            entries.remove(_STARTUP)
            rest["PYTHONPATH"] = os.pathsep.join(entries)
            if not entries:
                del rest["PYTHONPATH"]
        return rest

    def _wrap_popen(self) -> None:
        """A reward may pass variables of its own, and on a shared server a tool runs while the guard is on."""
        start = subprocess.Popen.__init__

        @functools.wraps(start)
        def start_as_due(process: Any, *args: Any, **options: Any) -> None:
            if self.on and len(args) <= _POSITION_OF_ENV:
                given = os.environ if options.get("env") is None else options["env"]
                options["env"] = self._ordinary(given) if self._for_model() else self._guarded(given)
            start(process, *args, **options)

        subprocess.Popen.__init__ = start_as_due  # type: ignore[method-assign, assignment]


def _python_path(variables: Mapping[Any, Any]) -> list[str]:
    text = os.fsdecode(variables.get("PYTHONPATH", ""))
    return [entry or "." for entry in text.split(os.pathsep)] if text else []


def _set_variables(wanted: dict[str, str]) -> None:
    for name in os.environ.keys() - wanted.keys():
        del os.environ[name]
    os.environ.update(wanted.items() - os.environ.items())
