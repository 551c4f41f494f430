"""Which file of a folder holds which framework's environment. Files are read as text here, and never run."""

import json
import re
from pathlib import Path
from typing import Any

from envfleet.errors import SpecError
from envfleet.textfile import read_text

OPENENV_MANIFEST = "openenv.yaml"
CLASS_FILE = "environment.py"
MCP_CONFIGS = (
    *("mcp_config.yaml", "mcp_config.yml", "mcp_config.json"),
    *("mcp.json", ".mcp.json", "claude_desktop_config.json"),
)
_MAX_SCANNED = 4 * 2**20


def has_own_class(folder: Path) -> bool:
    """Whether the folder's environment.py uses `envfleet.Environment`."""
    source = _source(folder / CLASS_FILE)
    return bool(re.search(r"\benvfleet\.Environment\b|\bfrom\s+envfleet\S*\s+import\b[^:=]*?\bEnvironment\b", source))


def openreward_script(folder: Path) -> Path | None:
    """The file that starts an openreward server, if the folder has one."""
    return _script(folder, "openreward", r"\bServer\s*\(", ("server.py", "main.py", "app.py"))


def benchmax_script(folder: Path) -> Path | None:
    """The file that defines a benchmax environment, if the folder has one."""
    if _imports(_source(folder / CLASS_FILE), "benchmax"):
        return folder / CLASS_FILE
    return _script(folder, "benchmax", r"(?m)^class\s+\w+\s*\([^)]*\bBaseEnv\b", ())


def benchmax_bundle(folder: Path) -> tuple[Path, Path, dict[str, Any]] | None:
    """The pickle, the metadata file and the metadata that benchmax's `write_bundle_files` wrote."""
    for path in sorted(folder.glob("*.json")):
        try:
            metadata = json.loads(read_text(path)) if path.stat().st_size <= _MAX_SCANNED else None
        except (ValueError, RecursionError, SpecError, OSError):
            continue
        if isinstance(metadata, dict) and {"benchmax_version", "pip_dependencies"} <= metadata.keys():
            lines = metadata["pip_dependencies"]
            if not isinstance(lines, list) or not all(isinstance(line, str) for line in lines):
                raise SpecError(f"{path.name}: `pip_dependencies` must be a list of requirements.")
            pickles = [file for file in sorted(folder.glob("*.pkl")) if not file.name.endswith(".args.pkl")]
            pickles = [file for file in pickles if file.stem == path.stem] or pickles
            if len(pickles) != 1:
                raise SpecError(
                    f"{path.name} describes a benchmax bundle, but {len(pickles)} .pkl files lie beside it.",
                    hint=f"Name the bundle's pickle {path.stem}.pkl, and see that no .gitignore hides it.",
                )
            return pickles[0], path, metadata
    return None


def _script(folder: Path, package: str, pattern: str, preferred: tuple[str, ...]) -> Path | None:
    sources = {path.name: _source(path) for path in sorted(folder.glob("*.py")) if not path.name.startswith("test_")}
    names = [name for name, source in sources.items() if _imports(source, package) and re.search(pattern, source)]
    names = [name for name in preferred if name in names][:1] or names
    if len(names) > 1:
        raise SpecError(
            f"Several files define a {package} environment: {', '.join(names)}.",
            hint=f"Name the one to serve {preferred[0] if preferred else CLASS_FILE}.",
        )
    return folder / names[0] if names else None


def _imports(source: str, package: str) -> bool:
    return bool(re.search(rf"(?m)^[ \t]*(?:from|import)\s+{package}\b", source))


def _source(path: Path) -> str:
    if not path.is_file():
        return ""
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        return file.read(_MAX_SCANNED)
