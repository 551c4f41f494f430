"""Recognises folders that hold another framework's environment, or a bundle. Runs none of their code."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from envfleet import bundling, hosted_layout
from envfleet.guest import contract
from envfleet.textfile import read_text

# Later releases under this name have another BaseEnv.
_BENCHMAX = "benchmax==0.1.2.dev22"


@dataclass(frozen=True)
class Hosted:
    """A kind of environment that another framework defines, or a bundle.

    `requirements` are installed if the folder declares none. `python` is a request as uv takes it.
    """

    kind: str
    requirements: list[str] = field(default_factory=list)
    python: str | None = None
    why_python: str = ""

    @property
    def module(self) -> str:
        """The guest module that loads it."""
        return f"{contract.KINDS_PACKAGE}.{self.kind}"


def detect(folder: Path) -> Hosted | None:
    """The hosted kind of the environment in a folder, or None if it is not one."""
    if (folder / bundling.MANIFEST).is_file() and not hosted_layout.has_own_class(folder):
        return _pickled("bundle", ["cloudpickle"], bundling.read_manifest(folder)["python"])
    if hosted_layout.has_own_class(folder):
        return None
    if (folder / hosted_layout.OPENENV_MANIFEST).is_file():
        return Hosted("openenv", _listed(folder / "server" / "requirements.txt") or ["openenv"])
    if hosted_layout.openreward_script(folder):
        return Hosted("openreward", ["openreward"])
    if found := hosted_layout.benchmax_bundle(folder):
        metadata = found[2]
        version = metadata["benchmax_version"]
        benchmax = _BENCHMAX if version == "unknown" else f"benchmax=={version}"
        return _pickled("benchmax", [benchmax, *metadata["pip_dependencies"]], str(metadata.get("python_version")))
    if hosted_layout.benchmax_script(folder):
        return Hosted("benchmax", [_BENCHMAX], ">=3.12", "benchmax needs Python 3.12 or later.")
    return None


def _pickled(kind: str, requirements: list[str], python: str) -> Hosted:
    if not re.fullmatch(r"\d+\.\d+", python):
        return Hosted(kind, requirements)
    return Hosted(kind, requirements, python, f"The bundle was made by Python {python}, and loads in no other.")


def _listed(file: Path) -> list[str]:
    lines = (re.sub(r"(^|\s)#.*", "", line).strip() for line in read_text(file).splitlines()) if file.is_file() else ()
    return [line for line in lines if line and not line.startswith("-")]
