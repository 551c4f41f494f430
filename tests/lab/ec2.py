"""moto's EC2, and a loop that makes each running instance a real host. Started by `world.Lab`, with no route out.

A host is an overlay on the node image, as the root of its own namespaces, running sshd with the key from the
instance's cloud-init data, behind its security group. The loop writes `instances.json`, and obeys files in `faults/`:
`terminate-ID` (a spot preemption), `unlucky-next` (the next instance is terminated while SkyPilot sets it up),
`block-PORT` (a firewall on the way), `unfit-disk` (a new instance's disk cannot hold image boxes) and those of
`refusals.py`. Each RunInstances call is a line of `launches.jsonl`.
"""

import itertools
import json
import logging
import os
import signal
import subprocess
import sys
import time
import traceback
from pathlib import Path

import boto3
import flask
import yaml
from moto.core.responses import BaseResponse
from moto.ec2.models import EC2Backend, ec2_backends, elastic_network_interfaces
from moto.server import ThreadedMotoServer
from refusals import ACCOUNT, Call, empty_listing, refusal

IMAGE, RUN = Path(sys.argv[1]), Path(sys.argv[2])
FAULTS = RUN / "faults"
REGIONS = ("us-east-1", "us-west-2")
LAUNCHER = "198.18.0.1"
# pivot_root, not chroot: inside a chroot the kernel refuses what the sandbox needs.
BOOT = r"""
set -e; d=$1; r=$d/root
mount -t overlay overlay -o lowerdir=$2,upperdir=$d/upper,workdir=$d/work $r
# A real machine's disk can hold the overlays of image boxes, which this root cannot. These are where a node keeps them.
if [ ! -e $d/../../faults/unfit-disk ]; then
  install -d -m 1777 $d/tmp; mount --bind $d/tmp $r/tmp
  install -d -o 1000 -g 1000 -m 700 $r/home/ubuntu/envfleet; install -d -m 700 $d/home $r/home/ubuntu/envfleet/home
  mount --bind $d/home $r/home/ubuntu/envfleet/home
fi
mount -t proc proc $r/proc; mount -t sysfs -o ro sysfs $r/sys; mount -t tmpfs -o mode=755 dev $r/dev
mount -t tmpfs -o ro cgroups $r/sys/fs/cgroup # crun wants a mount there, even to use no cgroup.
# An instance must not count the kills for memory elsewhere on this machine, or its agent would end its rollouts.
# With a part of /proc covered, only an agent that is root can make a sandbox.
cat /proc/vmstat > $d/vmstat; mount --bind $d/vmstat $r/proc/vmstat
cp -a /dev/null /dev/zero /dev/full /dev/random /dev/urandom /dev/tty $r/dev/; mkdir $r/dev/shm $r/dev/pts
mount -t tmpfs -o size=4g shm $r/dev/shm; mount -t devpts -o newinstance,ptmxmode=666 pts $r/dev/pts
ln -s pts/ptmx $r/dev/ptmx; ln -s /proc/self/fd $r/dev/fd
ln -s fd/0 $r/dev/stdin; ln -s fd/1 $r/dev/stdout; ln -s fd/2 $r/dev/stderr
hostname $3; printf '127.0.0.1 localhost\n%s %s\n' $4 $3 > $r/etc/hosts
install -d -o 1000 -g 1000 -m 700 $r/home/ubuntu/.ssh
install -o 1000 -g 1000 -m 600 $d/keys $r/home/ubuntu/.ssh/authorized_keys
echo booted; read go; mkdir -p $r/run/sshd $r/old
cd $r; pivot_root . old; hash -r; umount -l /old; rmdir /old
exec env -i /usr/bin/tini -- /usr/sbin/sshd -D -e
"""


def sh(command):
    subprocess.run(["sh", "-ec", command], check=True)


class Host:
    def __init__(self, instance):
        self.folder = folder = RUN / "nodes" / instance.id
        for name in ("upper", "work", "root"):
            (folder / name).mkdir(parents=True, exist_ok=True)
        user = yaml.safe_load(instance.user_data.decode())["users"][0]
        (folder / "keys").write_text("\n".join(user["ssh_authorized_keys"]) + "\n")
        private, layers = instance.private_ip, f"{RUN / 'layer'}:{IMAGE}"
        boot = ["sh", "-c", BOOT, "boot", folder, layers, "ip-" + private.replace(".", "-"), private]
        with open(folder / "console.log", "a") as console:
            self.process = subprocess.Popen(
                ["unshare", "-npmuif", "--kill-child", *boot],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=console,
            )
        if not self.process.stdout.readline():
            raise SystemExit((folder / "console.log").read_text())
        self.pid = pid = int(subprocess.check_output(["pgrep", "-P", str(self.process.pid)]))
        self.rules = None
        sh(
            f"ip link add v{pid} type veth peer name eth0 netns {pid}; ip link set v{pid} master br0 up;"
            f"nsenter -t {pid} -n sh -ec 'ip addr add {private}/16 dev eth0;"
            f"ip addr add {instance.public_ip}/16 dev eth0; ip link set lo up; ip link set eth0 up'"
        )
        self.process.stdin.write(b"go\n")
        self.process.stdin.close()

    def firewall(self, instance, running):
        rules = ["iif lo accept", "ct state established,related accept"]
        rules += [f"tcp dport {fault.name.removeprefix('block-')} drop" for fault in FAULTS.glob("block-*")]
        for rule in (rule for group in instance.security_groups for rule in list(group.ingress_rules)):
            source = rule.source_group.get("GroupId")
            sources = [other.private_ip for other in running if any(g.id == source for g in other.security_groups)]
            sources += [rule.ip_range["CidrIp"]] if "CidrIp" in rule.ip_range else []
            ports = "" if rule.ip_protocol == "-1" else f"{rule.ip_protocol} dport {rule.from_port}-{rule.to_port}"
            rules += [f"ip saddr {each} {ports} accept" for each in sources]
        if rules != self.rules:
            self.rules = rules
            chain = "chain input { type filter hook input priority 0; policy drop;\n" + "\n".join(rules) + "\n}"
            text = f"add table ip sg\ndelete table ip sg\ntable ip sg {{ {chain}\n}}\n"
            subprocess.run(["nsenter", "-t", str(self.pid), "-n", "chroot", IMAGE, "nft", text], check=True)

    def wrote(self, path):
        return (self.folder / "upper" / path).exists()

    def power_off(self):
        os.kill(self.pid, signal.SIGKILL)
        self.process.wait()


def amend_moto():
    serial = itertools.count(258)
    # moto hands out real Amazon addresses. This range is reserved for tests.
    elastic_network_interfaces.random_public_ip = lambda: "198.18.{}.{}".format(*divmod(next(serial), 256))
    run_instances, call_action = EC2Backend.run_instances, BaseResponse.call_action

    def run_and_note(backend, *args, **options):
        reservation = run_instances(backend, *args, **options)
        disks = options.get("block_device_mappings", [])
        for instance in reservation.instances:
            instance.disk_gb = sum(int(disk["Ebs"]["VolumeSize"]) for disk in disks)
            instance.unlucky = take_fault("unlucky-next")
            instance.began = time.time()  # Also tells the loop that moto has finished making it.
        return reservation

    def answer(response):
        call = describe_call(response)
        faults = {fault.name for fault in FAULTS.iterdir()} if flask.request.remote_addr == LAUNCHER else set()
        refused = refusal(call, faults)
        if call.action == "RunInstances":
            with open(RUN / "launches.jsonl", "a") as log:
                log.write(json.dumps(call._asdict() | {"error": refused and refused.code}) + "\n")
        if refused:
            return refused.status, {}, refused.xml(call.service)
        if listing := empty_listing(call, faults):
            return 200, {}, listing
        return call_action(response)

    EC2Backend.run_instances, BaseResponse.call_action = run_and_note, answer


def describe_call(response):
    action = response._get_action()
    image = response._get_param("ImageId") if action == "RunInstances" else None
    return Call(
        service=response.service_name,
        action=action,
        region=response.region,
        dry_run=bool(response._get_param("DryRun")),
        machine=response._get_param("InstanceType"),
        spot=response._get_param("InstanceMarketOptions.MarketType") == "spot",
        unknown_image=image if image and image not in ec2_backends[ACCOUNT][response.region].amis else None,
    )


def take_fault(name):
    """Whether this fault was set. It is then over."""
    try:
        (FAULTS / name).unlink()
    except FileNotFoundError:
        return False
    return True


def open_account():
    for region in REGIONS:  # SkyPilot wants a public subnet, and moto's default VPC has no gateway.
        ec2 = boto3.resource("ec2", region_name=region)
        vpc, gateway = next(iter(ec2.vpcs.all())), ec2.create_internet_gateway()
        gateway.attach_to_vpc(VpcId=vpc.id)
        for table in vpc.route_tables.all():
            table.create_route(DestinationCidrBlock="0.0.0.0/0", GatewayId=gateway.id)
    iam = boto3.client("iam", region_name=REGIONS[0])  # SkyPilot would sleep for 30 s after making these itself.
    iam.create_role(RoleName="skypilot-v1", AssumeRolePolicyDocument="{}")
    iam.create_instance_profile(InstanceProfileName="skypilot-v1")
    iam.add_role_to_instance_profile(InstanceProfileName="skypilot-v1", RoleName="skypilot-v1")


def reconcile(hosts, records):
    instances = [
        instance
        for region in REGIONS
        for reservation in list(ec2_backends[ACCOUNT][region].reservations.values())
        for instance in list(reservation.instances)
        if hasattr(instance, "began")
    ]
    for instance in instances:
        unlucky = instance.unlucky and instance.id in hosts and hosts[instance.id].wrote("home/ubuntu/.sky")
        if instance.state == "running" and (unlucky or (FAULTS / f"terminate-{instance.id}").exists()):
            instance.terminate()
        elif instance.id in hosts and hosts[instance.id].wrote("run/powered-off"):
            instance.stop()
    running = {instance.id: instance for instance in instances if instance.state == "running"}
    for gone in hosts.keys() - running.keys():
        hosts.pop(gone).power_off()
    for instance in running.values():
        if not instance.security_groups:  # moto leaves them on the NIC. AWS reports them on the instance.
            instance.security_groups, instance.nics[0]._group_set = list(instance.nics[0]._group_set), []
        if instance.id not in hosts:
            hosts[instance.id] = Host(instance)
        hosts[instance.id].firewall(instance, running.values())
    for instance in instances:
        record = records.setdefault(instance.id, {"id": instance.id, "began": instance.began, "ended": None})
        tags = {tag["key"]: tag["value"] for tag in instance.get_tags()}
        record.update(
            state=instance.state,
            region=instance.region_name,
            zone=instance.availability_zone,
            machine=instance.instance_type,
            disk_gb=instance.disk_gb,
            spot=instance.lifecycle == "spot",
            cluster=tags.get("skypilot-cluster-name", ""),
            head=tags.get("skypilot-head-node") == "1",
        )
        if instance.id in running:
            record.update(ip=instance.public_ip, pid=hosts[instance.id].pid)
        else:
            record["ended"] = record["ended"] or time.time()


def main():
    assert not subprocess.check_output(["ip", "route"]), "refusing to run outside an empty network namespace"
    sh(
        "ip link set lo up; ip link add br0 address 02:00:00:00:00:01 type bridge;"
        "ip addr add 198.18.0.1/16 dev br0; ip link set br0 up"
    )
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    amend_moto()
    ThreadedMotoServer(LAUNCHER, 5000).start()
    open_account()
    os.set_blocking(0, False)
    hosts, records, written = {}, {}, None
    while sys.stdin.buffer.read() is None:  # The test holds the other end, so the world cannot outlive it.
        try:
            reconcile(hosts, records)
        except (RuntimeError, LookupError):  # moto's threads changed an instance under us. The next pass sees it whole.
            traceback.print_exc()
            time.sleep(0.25)
            continue
        if (text := json.dumps(list(records.values()))) != written:
            (RUN / "draft").write_text(written := text)
            (RUN / "draft").replace(RUN / "instances.json")
        time.sleep(0.25)
    os._exit(0)


if __name__ == "__main__":
    main()
