"""A sealed world in which the real SkyPilot makes pods on a real one-node Kubernetes."""

import contextlib
import copy
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from lab.base import BUILT, PATIENCE, SYSTEM_PATH, BaseLab, write_sky_files
from lab.kube.images import write_images
from support import until

HERE = Path(__file__).parent
KUBE_BUILT = BUILT / "kubernetes"
IMAGES = "localhost:5000/lab"
LAPTOP_GROUP = "7777"


class KubeLab(BaseLab):
    """The launcher is the cluster's administrator, in the namespace `default`, and can reach pods' addresses."""

    launcher = "10.77.0.1"
    resources = {"infra": "kubernetes", "cpus": 0.25}
    has_pods = True
    _programs = f"{KUBE_BUILT}/bin:{KUBE_BUILT}/debs/usr/bin:{KUBE_BUILT}/debs/usr/sbin:{SYSTEM_PATH}"
    _enter = ("-n", "-p", "-m", "-i", "-u")

    def __init__(self):
        assert ":memory:" in Path("/proc/self/cgroup").read_text(), "The Kubernetes lab needs cgroup v1."
        super().__init__(HERE / "build.sh", KUBE_BUILT)

    def __enter__(self):
        write_images(self.folder / "blobs", KUBE_BUILT, self._wheels, self.node_variables)
        variables = {"PATH": self._programs, "HOME": str(self.folder / "tmp"), "TMPDIR": str(self.folder / "tmp")}
        variables |= {"LAPTOP_GROUP": LAPTOP_GROUP, "SKYLAB_KEEP": os.environ.get("SKYLAB_KEEP", "")}
        cluster = ["catatonit", "--", "bash", HERE / "cluster.sh", KUBE_BUILT]
        self._log = open(self.folder / "cluster.log", "w+")  # Held open, since the keeper removes the folder.
        self._keeper = subprocess.Popen(
            [sys.executable, HERE / "keeper.py", self.folder, *cluster],
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            env=variables,
            start_new_session=True,
        )
        try:
            until(lambda: self._alive() and (self.folder / "ready").exists(), PATIENCE)
            self._init = psutil.Process(self._keeper.pid).children()[0].children()[0]
            self._make_home()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._keeper.communicate()
        super().__exit__()
        with self._log:
            assert self._keeper.returncode == 0, self._said()

    def reset(self):
        """End every fleet that is not set aside, and whatever it left."""
        self.end_fleets()
        for item in self.pods() + self.services():
            self.kubectl("delete", item["kind"], item["metadata"]["name"], "-n", item["metadata"]["namespace"], "--now")

    def from_laptop(self):
        """This lab, with commands that reach the API server and no pod or Service, as with kind or a VPN."""
        laptop = copy.copy(self)
        laptop._enter = (*self._enter, "-G", LAPTOP_GROUP)
        return laptop

    @contextlib.contextmanager
    def under_baseline(self):
        """Meanwhile the launcher's namespace is `baseline`, which enforces that Pod Security level."""
        self.kubectl("config", "set-context", "--current", "--namespace", "baseline")
        try:
            yield
        finally:
            self.kubectl("config", "set-context", "--current", "--namespace", "default")

    def lose_launcher(self):
        """Kill SkyPilot's API server and all else that the launcher runs. Later commands get an empty home."""

        def kill_all():
            found = [process for process in self.processes() if self._started_by_launcher(process)]
            for process in found:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            return not found

        until(kill_all)
        self.home = Path(tempfile.mkdtemp(prefix="home-", dir=self.folder))
        self._make_home()

    def kubectl(self, *arguments, check=True):
        return self.run("kubectl", *arguments, check=check)

    def pods(self, of=None):
        """The pods of the fleet named `of`, or else those of every fleet that is not set aside."""
        return self._list("pods", of)

    def services(self, of=None):
        """Like `pods`. The API server's own Service is left out."""
        return [each for each in self._list("services", of) if each["metadata"]["name"] != "kubernetes"]

    def machines(self, fleet):
        return sorted(self.pods(fleet), key=lambda pod: not pod["metadata"]["name"].endswith("-head"))

    def on_node(self, machine, *command):
        names = machine["metadata"]
        return self.kubectl("exec", "-n", names["namespace"], names["name"], "--", *command).stdout

    def _list(self, kind, of):
        assert self._alive()
        items = json.loads(self.kubectl("get", kind, "--all-namespaces", "-o", "json").stdout)["items"]
        if of:
            return [each for each in items if of in each["metadata"]["name"].split("-")]
        return [each for each in items if self._aside.isdisjoint(each["metadata"]["name"].split("-"))]

    def _make_home(self):
        images = f"Tag,Region,OS,OSVersion,ImageId,CreationDate\nskypilot:custom-cpu-ubuntu-2204-v1,,,,{IMAGES}:sky,\n"
        files = {"config.yaml": "allowed_clouds: [kubernetes]\n", "catalogs/v8/kubernetes/images.csv": images}
        write_sky_files(self.home, files)
        (self.home / ".kube").mkdir()
        shutil.copy(self.folder / "kubeconfig", self.home / ".kube/config")

    def _started_by_launcher(self, process):
        """The cluster's own processes are in the keeper's cgroups."""
        try:
            return self.folder.name not in Path(f"/proc/{process.pid}/cgroup").read_text()
        except OSError:
            return False

    def _alive(self):
        assert self._keeper.poll() is None, self._said()
        return True

    def _said(self):
        self._log.seek(0)
        return self._log.read()
