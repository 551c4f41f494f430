"""Learns which libraries a program imports, and imports them once in the fork server that its servers fork from."""

import gc
import importlib
import importlib.machinery
import importlib.util
import json
import os
import random
import sys
import threading
from typing import Any

from envfleet.guest import contract, warmup

_unseeded: list[random.Random] = []


class Recorder:
    """Watches a first, plain run. Whatever is imported after the user's code changes its surroundings is left out."""

    def __init__(self, descriptor: int, folder: str, own: list[str]) -> None:
        self._names: dict[str, None] = {}
        self._own = {"__main__", *own}
        self._library_path = {entry for entry in sys.path if not _within(entry, folder)}
        self._stopped = False
        sys.meta_path.insert(0, self)
        sys.addaudithook(self._audit)
        threading.Thread(target=self._report, args=(descriptor,), daemon=True).start()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        """Note an import, and leave it to the other finders."""
        added = [entry for entry in sys.path if entry not in self._library_path]
        if "." not in name and (spec := importlib.machinery.PathFinder.find_spec(name, added)) and spec.origin:
            self._own.add(name)
        if not self._stopped and name.partition(".")[0] not in self._own:
            self._names[name] = None

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event in ("os.putenv", "os.unsetenv"):
            frame: Any = sys._getframe()
            while frame is not None:
                package = str(frame.f_globals.get("__name__")).partition(".")[0]
                if frame.f_code.co_name == "<module>":
                    self._stopped |= package in self._own or package not in self._names
                    return
                frame = frame.f_back
            self._stopped = True

    def _report(self, descriptor: int) -> None:
        os.read(descriptor, 1)
        names = [name for name in list(self._names) if name in sys.modules]
        own = sorted(self._own - {"__main__"})
        learned = contract.Imports(modules=names, own=own, patterns=warmup.compiled_patterns(), schemas=[])
        with open(descriptor, "w") as file:
            file.write(json.dumps(learned) + "\n")


def preload(learned: contract.Imports, folder: str) -> str:
    """Import what a first run did. Gives the reason why this process is now unsafe to fork, or "" if it is safe."""
    descriptors, seed = set(os.listdir("/proc/self/fd")), random.Random.seed

    def noting(generator: random.Random, a: Any = None, version: int = 2) -> None:
        if a is None and not isinstance(generator, random.SystemRandom):
            _unseeded.append(generator)
        seed(generator, a, version)

    random.Random.seed = noting  # type: ignore[assignment]
    for name in learned["modules"]:
        package = name.partition(".")[0]
        try:
            if package in sys.modules or (name == package and _is_library(name, folder)):
                importlib.import_module(name)
        except (Exception, SystemExit) as error:
            # Some submodules exist only once other code has run. A half-imported package is another matter.
            if name == package:
                return f"importing {name} ahead of it raised {error!r:.200}"
    random.Random.seed = seed  # type: ignore[method-assign]
    warmup.warm_up(learned["patterns"], learned["schemas"])
    sys.stdout.flush()
    gc.collect()
    # Libraries that can be forked, such as OpenBLAS, stop their threads when it happens.
    if not (child := os.fork()):
        os._exit(0)
    os.waitpid(child, 0)
    gc.freeze()  # A collection in a server would otherwise write to every page that it shares.
    for name, module in list(sys.modules.items()):
        if name in learned["own"] or _within(str(getattr(module, "__dict__", {}).get("__file__")), folder):
            return f"a library imports the environment's own module {name}"
    if len(os.listdir("/proc/self/task")) > 1:
        return "a library starts a thread when it is imported"
    if len(os.listdir("/proc/self/fd")) > len(descriptors):
        return "a library opens a file, a connection or a device when it is imported"
    return ""


def reseed() -> None:
    """In a new server: seed the libraries' random generators anew. Python does that for its own global one."""
    for generator in _unseeded:
        generator.seed()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()


def _is_library(name: str, folder: str) -> bool:
    spec = importlib.util.find_spec(name)
    return spec is not None and not _within(spec.origin or "", folder)


def _within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder}/")
