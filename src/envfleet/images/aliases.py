"""Names for stored images that only one build sees, so that no other takes a stand-in or an old image for its base.

They are in a second storage, which has a list of images and no layers.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

from envfleet.images import catalog
from envfleet.images.jobs import JailContents

_FOLDER = "/run/aliases"
OPTION = f"--storage-opt=overlay.imagestore={_FOLDER}"
_EMPTY_FILES = ("overlay-images/images.lock", "overlay-layers/layers.lock", "overlay/l/.keep")


def jail_contents(root: Path, ids: Mapping[str, str]) -> JailContents:
    """What a jail needs so that, with OPTION, buildah finds the images of these ids by these references."""
    stored = {record["id"]: record for record in json.loads((root / catalog.IMAGES).read_bytes())}
    records, folders = [], {}
    for reference, image_id in ids.items():
        # buildah ignores an image in a second storage if the first has one of the same id.
        alias_id = hashlib.sha256(f"{reference} {image_id}".encode()).hexdigest()
        records.append(stored[image_id] | {"id": alias_id, "names": [reference]})
        folders[f"{_FOLDER}/overlay-images/{alias_id}"] = str(root / "overlay-images" / image_id)
    files = {f"{_FOLDER}/{name}": "" for name in _EMPTY_FILES} | {f"{_FOLDER}/{catalog.IMAGES}": json.dumps(records)}
    return JailContents(writable=folders, files=files)
