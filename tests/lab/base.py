"""What the two labs share: a launcher's home, and commands that run inside namespaces with no route out."""

import fcntl
import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import yaml

from envfleet.controller.providers.shipping import requirements
from support import ROOT, write_files

HERE = Path(__file__).parent
BUILT = Path(os.environ.get("SKYLAB_DIR") or Path.home() / ".cache" / "skylab")
ENV = HERE / "env"
PATIENCE = 1200
SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
FILES_PORT = 8001  # Where `outside.py` serves packages, at the launcher's address.
OFFLINE = {
    "SKYPILOT_DISABLE_USAGE_COLLECTION": "1",
    "DO_NOT_TRACK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "AWS_EC2_METADATA_DISABLED": "true",
    "ENVFLEET_METADATA_URL": "http://127.0.0.1:8169",  # Each node's own loopback.
}


def build(script, built):
    """Builds what is missing, and returns the folder with the wheels that envfleet needs on a node."""
    built.mkdir(parents=True, exist_ok=True)
    wheels = built / f"wheels-{hashlib.sha256(repr(requirements()).encode()).hexdigest()[:10]}"
    with open(built / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        subprocess.run(["bash", script, built], check=True)
        if not wheels.exists():
            draft = tempfile.mkdtemp(dir=built)
            subprocess.run([built / "venv/bin/pip", "wheel", "-qq", "-w", draft, *requirements()], check=True)
            os.rename(draft, wheels)
    return wheels


def write_sky_files(home, files):
    """A catalog with no checksum beside it counts as edited by its user, so SkyPilot never downloads another."""
    common = {
        # A fresh entry stops the API server's daily look for a newer release, which has no switch.
        "version_cache.json": json.dumps({"release_version": None, "cached_at": time.time()}),
        "catalogs/v8/common/accelerators.csv": "AcceleratorName,Clouds\nL4,\"['aws']\"\n",
        "catalogs/v8/common/metadata.csv": "GPU,MemoryGB,Manufacturer\nL4,24,NVIDIA\n",
    }
    write_files(home / ".sky", common | files)
    # Another cloud's key, which SkyPilot has no switch to keep from nodes.
    write_files(home, {".lambda_cloud/lambda_keys": "api_key = made-up\n"})


class BaseLab:
    """Commands run with this checkout's envfleet, which has no SkyPilot, and with `sky` on the PATH.

    A subclass starts the namespaces in `__enter__`, and sets `_init` to their first process.
    """

    variables = OFFLINE
    launcher = None  # Its address, as nodes see it.
    resources = None  # Of a spec that names none.
    has_pods = False
    _programs = SYSTEM_PATH
    _enter = ("-n", "-p", "-m")

    def __init__(self, script, built):
        self._built, self._wheels = built, build(script, built)
        self.folder = Path(tempfile.mkdtemp(prefix="run-", dir=built))
        self.home = self.folder / "home"
        self._init, self._aside = None, set()
        (self.folder / "tmp").mkdir()
        # SkyPilot shares SSH connections through /tmp, by user and address, and every lab has the same addresses.
        self._user_id = hashlib.sha256(bytes(self.folder)).hexdigest()[:8]

    def __exit__(self, *_):
        shutil.rmtree(f"/tmp/sky_ssh_{self._user_id}", ignore_errors=True)

    @property
    def node_variables(self):
        """What every process on a node has."""
        return self.variables | {"ENVFLEET_CONDA_CHANNEL": f"http://{self.launcher}:{FILES_PORT}/conda"}

    def machines(self, fleet):
        """The running instances or the pods of a fleet, the head first."""
        raise NotImplementedError

    def on_node(self, machine, *command):
        """Run a command on one of those as SkyPilot's user, outside any box, and give its output."""
        raise NotImplementedError

    def set_aside(self, *names):
        """Leave these fleets to run beside later tests, which see their machines only by asking for them."""
        self._aside.update(names)

    def end_fleets(self):
        for record in self.home.glob(".envfleet/fleets/*"):
            if record.name not in self._aside:
                self.run("envfleet", "down", record.name)

    def start(self, *command, env=None, **options):
        variables = self.variables | {
            "HOME": str(self.home),
            "TMPDIR": str(self.folder / "tmp"),
            "USER": "root",
            "SKYPILOT_USER_ID": self._user_id,
            "ENVFLEET_NEAR": "anywhere",  # So that the price alone picks the region.
            "LANG": "C.UTF-8",
            "PIP_NO_INDEX": "1",
            "PIP_FIND_LINKS": str(self._built / "wheels"),
            "PIP_CONFIG_FILE": os.devnull,
            "PATH": f"{self._built}/venv/bin:{self._programs}",
        }
        words = [sys.executable, "-m", *command] if command[0] == "envfleet" else command
        return subprocess.Popen(
            ["nsenter", "-t", str(self._init.pid), *self._enter, "env", "-C", ROOT, *map(str, words)],
            env=variables | (env or {}),
            text=True,
            **{"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options,
        )

    def run(self, *command, check=True, env=None):
        return finish(self.start(*command, env=env), check=check)

    def status(self, name):
        return json.loads(self.run("envfleet", "status", name, "--json").stdout)

    def train(self, *arguments, env=None):
        return self.start(sys.executable, HERE / "trainer.py", *arguments, env=env)

    def processes(self, *words):
        """The processes of this world, off its nodes, that have all these words as arguments."""
        found = []
        for process in psutil.process_iter(["cmdline"]):
            if set(words) <= set(process.info["cmdline"] or ()) and _namespace(process) == _namespace(self._init):
                found.append(process)
        return found

    def spec(self, name, env, **keys):
        path = self.folder / f"{name}.yaml"
        values = {"name": name, "env": str(env), "provider": "skypilot", "resources": self.resources, **keys}
        path.write_text(yaml.safe_dump(values))
        return path


def finish(process, check=True):
    out, err = process.communicate(timeout=PATIENCE)
    command = process.args[process.args.index(ROOT) + 1 :]
    assert not check or process.returncode == 0, f"{command} exited {process.returncode}:\n{out}\n{err}"
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def _namespace(process):
    try:
        return os.readlink(f"/proc/{process.pid}/ns/pid")
    except OSError:
        return None
