"""Stand-ins, inside a lab, for what images need of the internet: conda-forge, Debian's archive and a registry.

They serve files that were fetched beforehand. Nothing is forwarded, so the lab still has no way out.
"""

import base64
import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import urllib.parse
import urllib.request
from pathlib import Path

import psutil

from envfleet.images import debian
from images import bases
from lab.base import BUILT, FILES_PORT
from support import until, write_files

REGISTRY_PORT = 5001
PASSWORD = "a-made-up-password"
LOGIN = base64.b64encode(f"ada:{PASSWORD}".encode()).decode()
_HTPASSWD = "ada:$2b$04$.9UwXN80hCk3U/lC/.ph1e.H2xZUu0FIhnufYDe6vQMw69CELu4SC"
_PACKAGES = ("?priority(required)", "apt", "usr-is-merged", "jq")  # A base, and what a task of the example installs.
_RECORD_KEYS = ("name", "version", "build", "build_number", "depends", "md5", "sha256", "size", "subdir")


class Outside:
    """`apt_source` names the archive. `private_image` is a Debian in `registry`, which needs the login in `logins`."""

    def __init__(self, lab):
        self._lab, self._stack = lab, contextlib.ExitStack()
        self._folder = Path(tempfile.mkdtemp(dir=lab.folder))
        self.apt_source = f"deb http://{lab.launcher}:{FILES_PORT}/debian bookworm main"
        self.registry = f"{lab.launcher}:{REGISTRY_PORT}"
        self.private_image = f"{self.registry}/private"
        self.logins = self._folder / "logins.json"

    def __enter__(self):
        folder = write_files(self._folder, {"htpasswd": _HTPASSWD})
        self.logins.write_text(json.dumps({"auths": {self.registry: {"auth": LOGIN}}}))
        with bases.Registry(folder / "registry") as self._registry:  # It is filled here, and then served in the lab.
            self._registry.push("private", bases.debian())
        settings = {
            "HTTP_ADDR": self.registry,
            "AUTH_HTPASSWD_REALM": "lab",
            "AUTH_HTPASSWD_PATH": f"{folder}/htpasswd",
        }
        variables = {f"REGISTRY_{name}": value for name, value in settings.items()}
        serving = ("docker-registry", "serve", self._registry.folder / "config.yml")
        self._serve(self._registry.log, "listening on", *serving, env=variables)
        serving = (sys.executable, "-u", "-m", "http.server", "-b", self._lab.launcher, "-d", _files(), FILES_PORT)
        self._file_server = self._serve(folder / "files.log", "Serving HTTP", *serving)
        return self

    def __exit__(self, *_):
        self._stack.close()

    def pulls(self):
        """How often the private image was sent."""
        return self._registry.pulls("private")

    def fetches_of(self, package):
        """How often this package of conda-forge or Debian was sent."""
        return len(re.findall(rf'"GET \S+/{package}[-_]\d\S+ HTTP/1.1" 200', (self._folder / "files.log").read_text()))

    @contextlib.contextmanager
    def packages_held_back(self):
        """Meanwhile, whoever asks for a package waits."""
        self._file_server.suspend()
        try:
            yield
        finally:
            self._file_server.resume()

    def _serve(self, log, ready, *command, env=None):
        with open(log, "w") as output:
            entering = self._lab.start("setpriv", "--pdeathsig=KILL", *command, env=env, stdout=output, stderr=output)
        self._stack.callback(entering.wait)
        self._stack.callback(entering.kill)
        until(lambda: ready in log.read_text() or entering.poll() is not None)
        assert entering.poll() is None, log.read_text()
        return psutil.Process(entering.pid).children()[0]


def _files():
    """A folder with `conda`, a channel of the pinned programs, and `debian`, part of that archive. It is made once."""
    prefix = bases.tools().crun.parent.parent
    folder = BUILT / f"packages-{prefix.name}"
    if not folder.exists():
        draft = Path(tempfile.mkdtemp(dir=BUILT))
        _write_channel(draft / "conda", prefix)
        _write_archive(draft / "debian")
        try:
            os.rename(draft, folder)
        except OSError:  # The other lab was quicker.
            shutil.rmtree(draft)
    return folder


def _write_channel(folder, prefix):
    """From the records of the packages that are installed in `prefix`."""
    index = {"info": {"subdir": "linux-64"}, "packages": {}, "packages.conda": {}}
    for file in prefix.glob("conda-meta/*.json"):
        record = json.loads(file.read_text())
        _download(record["url"], folder / "linux-64" / record["fn"])
        kind = "packages.conda" if record["fn"].endswith(".conda") else "packages"
        index[kind][record["fn"]] = {key: record[key] for key in _RECORD_KEYS}
    (folder / "linux-64/repodata.json").write_text(json.dumps(index))


def _write_archive(folder):
    """Debian's own signed lists, and the files of `_PACKAGES` and of all that those need."""
    archive = bases.debian_source().split()[1]
    for name in ("dists/bookworm/InRelease", "dists/bookworm/main/binary-amd64/Packages.xz"):
        _download(f"{archive}/{name}", folder / name)
    with tempfile.TemporaryDirectory() as root:
        source = f"deb [signed-by={debian.KEYRING}] copy:{folder} bookworm main\n"
        config = f'Dir "{root}"; Dir::State::status "/dev/null";\n'
        config += 'APT::Sandbox::User "root"; Acquire::Languages "none";\n'
        write_files(Path(root), {"etc/apt/sources.list": source, "config": config})
        for name in ("etc/apt/apt.conf.d", "etc/apt/preferences.d", "var/lib/apt/lists", "var/cache/apt/archives"):
            Path(root, name).mkdir(parents=True)
        variables = os.environ | {"APT_CONFIG": f"{root}/config"}
        subprocess.run(["apt-get", "-qq", "update", "--error-on=any"], env=variables, check=True)
        listing = ["apt-get", "-qq", "install", "--print-uris", "--no-install-recommends", *_PACKAGES]
        listed = subprocess.check_output(listing, env=variables, text=True)
    for name in re.findall(r"/(pool/\S+)'", listed):
        _download(f"{archive}/{name}", folder / urllib.parse.unquote(name))


def _download(url, file):
    file.parent.mkdir(parents=True, exist_ok=True)
    request = urllib.request.Request(url, headers={"User-Agent": "envfleet-tests"})
    with urllib.request.urlopen(request, timeout=300) as response:
        file.write_bytes(response.read())
