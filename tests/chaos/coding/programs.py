"""What a coding episode needs besides its own files. The benchmark uses these too."""

import io
import zipfile
from pathlib import Path

from images import python_layer

ENVIRONMENT = Path(__file__).with_name("coder")
IMAGE_CONFIG = {"WorkingDir": "/app", "Env": [f"PATH={python_layer.PATH}"]}
WHEEL = "rounding-1.0-py3-none-any.whl"
PYTEST = "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 python -m pytest -q"
GIT_COMMIT = "git -c user.name=Model -c user.email=model@example.invalid commit -q"


def wheel():
    """The bytes of a small package, whose `rounding.down(n, step)` the episodes' code imports."""
    files = {
        "rounding/__init__.py": "def down(n, step):\n    return n - n % step\n",
        "rounding-1.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: rounding\nVersion: 1.0\n",
        "rounding-1.0.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    record = "rounding-1.0.dist-info/RECORD"
    files[record] = "".join(f"{name},,\n" for name in [*files, record])
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for name, text in files.items():
            archive.writestr(zipfile.ZipInfo(name), text)
    return packed.getvalue()


def for_forked_boxes():
    """The keys of a spec that give forked boxes pytest, pip and uv. Image boxes get them from `bases.python`."""
    venv = python_layer.tools_venv()
    # The spec's PATH is that of image boxes too, which lack the first folder.
    return {"readable": [str(venv)], "envs": {"PATH": f"{venv}/bin:{python_layer.PATH}"}}
