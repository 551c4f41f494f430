"""A sealed world in which the real SkyPilot rents machines from a stand-in for AWS."""

import json
import os
import shlex
import shutil
import subprocess

import psutil

from lab.base import BUILT, HERE, OFFLINE, PATIENCE, SYSTEM_PATH, BaseLab, write_sky_files
from support import until

QUIET = OFFLINE | {"AWS_DEFAULT_REGION": "us-east-1", "AWS_ENDPOINT_URL": "http://198.18.0.1:5000"}
# Invented: machine, CPUs, GB, dollars an hour on demand and as spot, region, zone.
PRICES = [
    ("m6i.large", 2, 8, 0.10, 0.04, "us-east-1", "use1-az1"),
    ("m6i.large", 2, 8, 0.11, 0.03, "us-west-2", "usw2-az1"),
    ("m6i.2xlarge", 8, 32, 0.36, 0.16, "us-east-1", "use1-az1"),
]
EXTRAS = 0.020534  # The dollars an hour that envfleet counts for a disk of 64 GB and an address.


def write_sky_home(home):
    machines = "".join(
        f"{m},,,{c},{gb},,{price},{spot},{r},{z},x86_64,,False,,,\n" for m, c, gb, price, spot, r, z in PRICES
    )
    images = "".join(
        f"skypilot:custom-cpu-ubuntu,{region},ubuntu,22.04,ami-12c6146b,20250101\n"
        for region in ("us-east-1", "us-west-2")
    )
    files = {
        "config.yaml": "allowed_clouds: [aws]\n",
        "catalogs/v8/aws/vms.csv": "InstanceType,AcceleratorName,AcceleratorCount,vCPUs,MemoryGiB,GpuInfo,Price,"
        "SpotPrice,Region,AvailabilityZone,Arch,LocalDiskType,NVMeSupported,LocalDiskSize,LocalDiskCount,"
        f"MaximumEfaInterfaces\n{machines}",
        "catalogs/v8/aws/images.csv": f"Tag,Region,OS,OSVersion,ImageId,CreationDate\n{images}",
        "catalogs/v8/aws/instance_quota_mapping.csv": "InstanceType,OnDemandInstanceCode,SpotInstanceCode\n",
        "catalogs/v8/gcp/vms.csv": "InstanceType,vCPUs,MemoryGiB,AcceleratorName,AcceleratorCount,GpuInfo,Region,"
        "AvailabilityZone,Price,SpotPrice\n"
        "n2-standard-2,2,8,,,,us-central1,us-central1-a,0.09,0.02\n"
        "n2-standard-2,2,8,,,,us-central1,us-central1-b,0.09,0.025\n",
    }
    write_sky_files(home, files)


class Lab(BaseLab):
    """The launcher is logged in to AWS after `reset`, and can reach instances' public addresses."""

    variables = QUIET
    launcher = "198.18.0.1"
    resources = {"cpus": 2}

    def __init__(self):
        super().__init__(HERE / "build.sh", BUILT)
        self._world, self._earlier = None, set()

    def __enter__(self):
        (self.folder / "faults").mkdir()
        (self.folder / "launches.jsonl").touch()
        write_sky_home(self.home)
        self._write_layer()
        init = [BUILT / "image/usr/bin/tini-static", "--", BUILT / "moto/bin/python", "-u", HERE / "ec2.py"]
        with open(self.folder / "ec2.log", "w") as log:
            self._world = subprocess.Popen(
                ["unshare", "-npmf", "--mount-proc", "--kill-child", *init, BUILT / "image", self.folder],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=QUIET
                | {"PATH": SYSTEM_PATH, "MOTO_IAM_LOAD_MANAGED_POLICIES": "true", "HOME": str(self.folder / "tmp")}
                | {"AWS_ACCESS_KEY_ID": "testing", "AWS_SECRET_ACCESS_KEY": "testing"},
                start_new_session=True,
            )
        until(lambda: self._alive() and (self.folder / "instances.json").exists(), PATIENCE)
        self._init = psutil.Process(self._world.pid).children()[0]
        return self

    def __exit__(self, *_):
        if self._world.poll() is None:
            self._init.kill()  # The first process of a PID namespace takes all the others with it.
        self._world.communicate()
        super().__exit__()
        if not os.environ.get("SKYLAB_KEEP"):
            shutil.rmtree(self.folder, ignore_errors=True)

    def reset(self):
        """End every fault, and every fleet that is not set aside."""
        for fault in (self.folder / "faults").iterdir():
            fault.unlink()
        self.end_fleets()
        for instance in self.instances("running"):
            self.fault(f"terminate-{instance['id']}")
        until(lambda: not self.instances("running"), PATIENCE)
        self._earlier |= {instance["id"] for instance in self.instances()}
        (self.folder / "launches.jsonl").write_text("")
        self.log_in()

    def log_in(self):
        (self.home / ".aws").mkdir(exist_ok=True)
        file = self.home / ".aws/credentials"
        if not file.exists():  # A fleet that is set aside may be reading it.
            file.write_text("[default]\naws_access_key_id = testing\naws_secret_access_key = testing\n")

    def log_out(self):
        shutil.rmtree(self.home / ".aws")
        self.run("sky", "check", check=False)  # SkyPilot remembers its last check.

    def all_terminated(self, of=None):
        """A moment after moto says so, `ec2.py` does."""
        return until(lambda: {instance["state"] for instance in self.instances(of=of)} == {"terminated"}, 30)

    def instances(self, state=None, of=None):
        """The instances of the fleet named `of`, or else those that this test made."""
        assert self._alive()
        listed = json.loads((self.folder / "instances.json").read_text())
        listed = [each for each in listed if state in (None, each["state"])]
        if of:
            return [each for each in listed if _belongs(each, of)]
        recent = [each for each in listed if each["id"] not in self._earlier]
        return [each for each in recent if not any(_belongs(each, name) for name in self._aside)]

    def machines(self, fleet):
        return sorted(self.instances("running", of=fleet), key=lambda instance: not instance["head"])

    def on_node(self, machine, *command):
        enter = ("nsenter", "-t", machine["pid"], "-n", "-p", "-m", "-u", "-i", "env", "-i")
        return self.run(*enter, "/bin/su", "-", "ubuntu", "-c", shlex.join(map(str, command))).stdout

    def launches(self, dry_run=False):
        """The RunInstances calls since the last `reset`. SkyPilot makes several for one offer that is refused."""
        calls = map(json.loads, (self.folder / "launches.jsonl").read_text().splitlines())
        return [call for call in calls if call["dry_run"] == dry_run]

    def disk(self, instance):
        """What this instance has written. It stays readable after the instance is gone."""
        return self.folder / "nodes" / instance["id"] / "upper"

    def agents_home(self, instance):
        """Its `~/envfleet/home`, with the agent's cache, which is not on `disk`. It too stays readable."""
        return self.folder / "nodes" / instance["id"] / "home"

    def fault(self, name):
        """See `ec2.py` and `refusals.py`. Unlink the result to end the fault."""
        path = self.folder / "faults" / name
        path.touch()
        return path

    def _alive(self):
        assert self._world.poll() is None, (self.folder / "ec2.log").read_text()
        return True

    def _write_layer(self):
        """What every node has on top of the image."""
        layer = self.folder / "layer"
        shutil.copytree(self._wheels, layer / "wheels", copy_function=os.link)
        (layer / "wheels").chmod(0o755)
        for name in ("etc", "usr/sbin"):
            (layer / name).mkdir(parents=True)
        variables = self.node_variables.items()
        (layer / "etc/environment").write_text("".join(f"{name}={value}\n" for name, value in variables))
        # Nodes share this machine's kernel, so a stand-in asks `ec2.py` to cut the power.
        (layer / "usr/sbin/shutdown").write_text("#!/bin/sh\ntouch /run/powered-off\n")
        (layer / "usr/sbin/shutdown").chmod(0o755)


def billed(instance):
    row = next(row for row in PRICES if (row[0], row[5]) == (instance["machine"], instance["region"]))
    return (row[4 if instance["spot"] else 3] + EXTRAS) * (instance["ended"] - instance["began"]) / 3600


def url_of(instance):
    return f"https://{instance['ip']}:8443"


def _belongs(instance, fleet):
    return fleet in instance["cluster"].split("-")
