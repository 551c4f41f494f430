"""Copying an image between nodes, as a tar file of skopeo's `dir:` form that leaves out layers which the target has."""

import hashlib
import json
import re
import shutil
import tarfile
from collections.abc import Collection
from pathlib import Path

from envfleet.images import catalog, config_files
from envfleet.images.catalog import Layer
from envfleet.images.jobs import Job, node_failure
from envfleet.images.storage import Storage, spare_bytes
from envfleet.system.threads import finish_in_thread

COPY_TIMEOUT = 3600
_MANIFEST = "manifest.json"
_DOCKER, _OCI = "application/vnd.docker", "application/vnd.oci"
# The media types of a manifest, a config and a layer that is not compressed.
_DOCKER_TYPES = (
    f"{_DOCKER}.distribution.manifest.v2+json",
    f"{_DOCKER}.container.image.v1+json",
    f"{_DOCKER}.image.rootfs.diff.tar",
)
_OCI_TYPES = (f"{_OCI}.image.manifest.v1+json", f"{_OCI}.image.config.v1+json", f"{_OCI}.image.layer.v1.tar")


async def export(storage: Storage, job: Job, image_id: str, wanted: Collection[str], target: Path) -> None:
    """Write a pinned image to `target`, with only the layers whose digests are `wanted`."""
    stored = await storage.catalog()
    layers = stored.chain(stored.images[image_id].layer)[::-1]
    sent = {_digits(layer.digest) for layer in layers if layer.digest in wanted}
    size = sum({layer.digest: layer.size for layer in layers if layer.digest in wanted}.values())
    _require_room(job.files, 2 * size, "export an image")  # A layer is there twice as it is read, and as it is packed.
    _require_room(target.parent, size, "export an image")
    blobs = job.files / "blobs" / "sha256"
    blobs.mkdir(parents=True)
    if sent:
        # skopeo skips a layer that an OCI folder seems to have. It would rewrite the config, so we take only layers.
        for digits in {_digits(layer.digest) for layer in layers} - sent:
            (blobs / digits).touch()
        command = ["skopeo", "--insecure-policy", "copy", "--quiet", "--dest-oci-accept-uncompressed-layers"]
        await job.run([*command, f"containers-storage:@{image_id}", f"oci:{config_files.WORK}"], "export", COPY_TIMEOUT)

    def write() -> None:
        config = catalog.config_of(storage.root, image_id)
        (blobs / image_id).write_bytes(config)
        (blobs / _MANIFEST).write_text(_manifest(catalog.manifest_of(storage.root, image_id), config, layers))
        with tarfile.open(target, "w", copybufsize=2**20) as tar:  # type: ignore[call-overload]
            for name in (_MANIFEST, image_id, *sent):
                tar.add(blobs / name, name)
                (blobs / name).unlink()

    await finish_in_thread(write)


async def receive(storage: Storage, job: Job, key: str, name: str, file: Path) -> None:
    """Store the image in `file` under `name`, and remove the file. skopeo checks each part against its digest."""
    size = file.stat().st_size
    _require_room(job.files, size, f"store {key}")
    try:
        image_id = await finish_in_thread(_unpack, file, job.files)
    except (tarfile.TarError, FileNotFoundError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise node_failure(f"The copy of the image {key} from another node is damaged: {error}.") from None
    await finish_in_thread(file.unlink)
    if (image := (await storage.catalog()).find(name)) is None or image.id != image_id:
        _require_room(job.files, 2 * size, f"store {key}")  # skopeo copies each layer before it unpacks that.
        command = ["skopeo", "--insecure-policy", "copy", "--quiet", f"dir:{config_files.WORK}"]
        await job.run([*command, f"containers-storage:{name}"], f"store {key}", COPY_TIMEOUT)


def _require_room(folder: Path, size: int, action: str) -> None:
    if size > (spare := max(spare_bytes(folder), 0)):
        message = f"The node needs {size >> 20:,} MiB of disk to {action}, and can spare {spare >> 20:,} MiB."
        raise node_failure(message, "Use larger disks, or lower `images.disk`.")


def _manifest(original: bytes, config: bytes, layers: list[Layer]) -> str:
    is_docker = json.loads(original).get("mediaType", "").startswith(_DOCKER)
    manifest_type, config_type, layer_type = _DOCKER_TYPES if is_docker else _OCI_TYPES
    digest = f"sha256:{hashlib.sha256(config).hexdigest()}"
    return json.dumps(
        {
            "schemaVersion": 2,
            "mediaType": manifest_type,
            "config": {"mediaType": config_type, "digest": digest, "size": len(config)},
            "layers": [{"mediaType": layer_type, "digest": layer.digest, "size": layer.size} for layer in layers],
        }
    )


def _unpack(file: Path, folder: Path) -> str:
    """Returns the image's id. The file may be several exports in a row, of which the last has the manifest."""
    with tarfile.open(file, "r:", ignore_zeros=True) as tar:
        for member in tar:
            is_part = member.isreg() and (member.name == _MANIFEST or re.fullmatch("[0-9a-f]{64}", member.name))
            if not is_part or (source := tar.extractfile(member)) is None:
                raise ValueError(f"it holds {member.name[:100]!r}")
            with open(folder / member.name, "wb") as target:
                shutil.copyfileobj(source, target, 2**20)
    (folder / "version").write_text("Directory Transport Version: 1.1\n")
    return _digits(json.loads((folder / _MANIFEST).read_bytes())["config"]["digest"])


def _digits(digest: str) -> str:
    return digest.removeprefix("sha256:")
