"""A folder written by `envfleet.bundle`."""

import pickle
import sys
from pathlib import Path

from envfleet import bundling
from envfleet.guest.interface import Kind
from envfleet.guest.kinds import scripts


def load(folder: Path) -> Kind:
    """The class in a bundle, as an envfleet or a benchmax environment."""
    manifest = bundling.read_manifest(folder)
    scripts.require_python(manifest["python"])
    sys.path.append(str(folder / bundling.SOURCES))
    hint = "Bundle again, with its package in `requirements`, or with the module in `modules` if it is your own."
    with scripts.naming_missing_modules(hint):
        if manifest["base"] == "benchmax":
            from envfleet.guest.kinds import benchmax

            benchmax.capture_logs()
        cls, args = pickle.loads((folder / bundling.PAYLOAD).read_bytes())
    if manifest["base"] == "benchmax":
        return benchmax.BenchmaxKind(cls, args)
    from envfleet.guest.kinds.classes import ClassKind

    return ClassKind(cls, args)
