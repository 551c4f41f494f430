"""Base images made on this machine, and a registry on loopback to serve them. None of this needs pytest.

with Registry(folder) as registry:
    reference = registry.push("debian", debian())
"""

import asyncio
import fcntl
import hashlib
import json
import os
import platform
import re
import shutil
import subprocess
import tarfile
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from envfleet.images.programs import programs
from images import python_layer
from support import CACHE, until

PATH = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"
_DEBIAN = [
    "--variant=apt",
    "--skip=output/dev",
    "--include=tmux,procps",
    *(f"--dpkgopt=path-exclude=/usr/share/{name}/*" for name in ("doc", "info", "locale", "man")),
    '--aptopt=Acquire::Check-Valid-Until "false"',
    '--aptopt=Acquire::Check-Date "false"',
    '--aptopt=Acquire::Languages "none"',
    '--aptopt=Acquire::Retries "3"',
    # This machine may reach its packages through a cache with a certificate of its own.
    '--customize-hook=mkdir -p "$1/etc/ssl/certs" "$1/usr/local/share/ca-certificates"',
    f"--customize-hook=upload {_CERTIFICATES} {_CERTIFICATES}",
    "--customize-hook=sync-in /usr/local/share/ca-certificates /usr/local/share/ca-certificates",
    '--customize-hook=rm -f "$1/etc/resolv.conf" "$1/etc/hostname"',
]


def tools():
    """crun, buildah and skopeo. It may be called with or without a running loop."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, programs()).result()


def new_cache(folder):
    """Make a value for ENVFLEET_CACHE that has a copy of the programs, and no image."""
    prefix = tools().crun.parents[1]
    shutil.copytree(prefix, folder / "programs" / prefix.name, symlinks=True)
    return folder


def debian():
    """The tar file of a small Debian 12, with apt, su, tmux and ps."""

    def make(target):
        command = ["mmdebstrap", "--quiet", "--format=tar", *_DEBIAN, "bookworm", target, debian_source()]
        subprocess.run(["unshare", "--mount", *command], check=True, stdin=subprocess.DEVNULL)

    return _cached("debian", [_DEBIAN, debian_source(), Path(_CERTIFICATES).read_text()], make)


def python():
    """The tar files of `debian` with Python, git, pytest, pip and uv. Its image needs `python_layer.PATH`."""
    recipe = [python_layer.tools_venv(), Path(python_layer.__file__).read_text()]
    return [debian(), _cached("python", recipe, python_layer.write)]


def busybox():
    """The tar file of a static BusyBox, with no bash and no libc. It has the users root and nobody."""
    program = Path(shutil.which("busybox"))

    def make(target):
        with tempfile.TemporaryDirectory() as scratch:
            root = Path(scratch)
            for name, mode in {".": 0o755, "bin": 0o755, "etc": 0o755, "root": 0o700, "tmp": 0o1777}.items():
                (root / name).mkdir(exist_ok=True)
                (root / name).chmod(mode)
            shutil.copy(program, root / "bin" / "busybox")
            for applet in set(subprocess.check_output([program, "--list"], text=True).split()) - {"busybox"}:
                (root / "bin" / applet).symlink_to("busybox")
            (root / "etc" / "passwd").write_text("root:x:0:0::/root:/bin/sh\nnobody:x:65534:65534::/:/bin/sh\n")
            (root / "etc" / "group").write_text("root:x:0:\nnogroup:x:65534:\n")
            _pack(root, target)

    return _cached("busybox", [program.stat().st_size, program.stat().st_mtime], make)


class Registry:
    """`docker-registry` at `address`, with its files in `folder`. `settings` are more sections of its config.

    It dies with the thread that started it.
    """

    def __init__(self, folder, host="127.0.0.1", port=0, settings=None):
        self.folder, self.log = Path(folder), Path(folder) / "registry.log"
        self.folder.mkdir(parents=True, exist_ok=True)
        config = {
            "version": "0.1",
            "log": {"level": "info"},
            "storage": {"filesystem": {"rootdirectory": str(self.folder / "data")}},
            **(settings or {}),
        }
        config["http"] = {"addr": f"{host}:{port}", **config.get("http", {})}
        (self.folder / "config.yml").write_text(json.dumps(config))
        with open(self.log, "wb") as log:
            command = ["setpriv", "--pdeathsig=KILL", "docker-registry", "serve", self.folder / "config.yml"]
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        self.pid = self._process.pid

        def listening():
            assert self._process.poll() is None, self.log.read_text()
            return re.search(r"listening on \S+:(\d+)", self.log.read_text())

        self.address = f"{host}:{until(listening)[1]}"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self._process.kill()
        self._process.wait()

    def push(self, name, *layers, config=None, login=None, architecture=None):
        """Serve an image as `name` or `name:tag`, and return its reference.

        Each layer is a folder or a tar file, lowest first. `config` has OCI's keys, such as User, Env and WorkingDir.
        """
        reference = f"{self.address}/{name if ':' in name else f'{name}:latest'}"
        with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
            _write_image(Path(scratch), layers, {"Env": [PATH], **(config or {})}, architecture)
            options = ["--quiet", "--preserve-digests", "--dest-tls-verify=false"]
            options += [f"--dest-creds={login}"] if login else []
            command = [tools().skopeo, "--insecure-policy", "copy", *options, f"dir:{scratch}", f"docker://{reference}"]
            # skopeo keeps notes in /var/lib/containers as root, and otherwise in XDG_DATA_HOME.
            variables = {"HOME": scratch, "XDG_DATA_HOME": scratch, "_CONTAINERS_ROOTLESS_UID": "1"}
            variables |= {"XDG_RUNTIME_DIR": scratch}
            subprocess.run(command, check=True, env=variables, stdin=subprocess.DEVNULL)
        return reference

    def pulls(self, name):
        """How often the most fetched layer of this repository was sent. A check of a tag sends none."""
        repository = name.removeprefix(f"{self.address}/").partition(":")[0]
        sent = re.findall(rf'"GET /v2/{re.escape(repository)}/blobs/(\S+) HTTP/[\d.]+" 200', self.log.read_text())
        layers = [digest for digest in sent if not self._is_config(digest)]
        return max(map(layers.count, layers), default=0)

    def _is_config(self, digest):
        digits = digest.removeprefix("sha256:")
        with open(self.folder / "data/docker/registry/v2/blobs/sha256" / digits[:2] / digits / "data", "rb") as blob:
            return blob.read(2) == b'{"'


def debian_source():
    """The first of this machine's apt sources that is Debian's main archive."""
    listed = subprocess.check_output(["apt-get", "indextargets", "--no-release-info"], text=True)
    return re.search(r"(?m)^Repo-URI: (\S+/debian)/$", listed)[1].join(["deb ", " bookworm main"])


def _cached(name, recipe, make):
    file = CACHE / "bases" / f"{name}-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:10]}.tar"
    file.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{file}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not file.exists():
            make(file.with_suffix(".draft"))
            file.with_suffix(".draft").rename(file)
    return file


def _pack(folder, target):
    with tarfile.open(target, "w") as tar:
        for entry in sorted(folder.iterdir()):
            tar.add(entry, entry.name)


def _write_image(folder, layers, config, architecture):
    """Write an image as skopeo's `dir:` reads it. Layers are not compressed, which saves time at both ends."""

    def blob(file, kind):
        with open(file, "rb") as opened:
            digest = hashlib.file_digest(opened, "sha256").hexdigest()
        if not (folder / digest).exists():
            (folder / digest).symlink_to(os.path.abspath(file))
        return {
            "mediaType": f"application/vnd.oci.image.{kind}",
            "digest": f"sha256:{digest}",
            "size": os.path.getsize(file),
        }

    described = []
    for number, layer in enumerate(map(Path, layers)):
        if layer.is_dir():
            _pack(layer, folder / f"{number}.tar")
        described.append(blob(folder / f"{number}.tar" if layer.is_dir() else layer, "layer.v1.tar"))
    whole = {
        "architecture": architecture or {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        "os": "linux",
        "config": config,
        "rootfs": {"type": "layers", "diff_ids": [layer["digest"] for layer in described]},
        "history": [{"created": "2020-01-01T00:00:00Z", "created_by": "tests"} for _ in described],
    }
    (folder / "config.json").write_text(json.dumps(whole))
    manifest = {
        "schemaVersion": 2,
        "mediaType": "application/vnd.oci.image.manifest.v1+json",
        "config": blob(folder / "config.json", "config.v1+json"),
        "layers": described,
    }
    (folder / "manifest.json").write_text(json.dumps(manifest))
    (folder / "version").write_text("Directory Transport Version: 1.1\n")
