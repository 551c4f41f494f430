"""An image box's writable layer, restored on another node."""

import pytest

from envfleet.spec import SHELL_SERVICE
from images.conftest import debian, registry  # noqa: F401
from snapshots.fleets import SnapshotRig

pytestmark = [pytest.mark.slow, pytest.mark.images]

LISTING = r"""
find / -xdev -printf '%p %M %U:%G %T@ %l' \( -type f -printf ' %s %n' -o -true \) -printf '\n' |
    grep -Ev '^/(proc|dev|sys|.envfleet|etc/(hosts|hostname|resolv.conf))[ /]' | sort
find /etc /work /opt /tmp /usr/share/moved -type f -exec sha256sum {} + 2>&1 | sort
"""
CHANGES = [
    "mkdir -p /work/empty /work/many; cd /work/many; for n in $(seq 400); do echo $RANDOM >$n; done",
    "rm /usr/bin/tmux; rm -r /var/log /usr/share/doc; mkdir /var/log; date +%N >/var/log/new",
    "mv /usr/share/misc /usr/share/moved; mv /etc/issue /opt/; echo more >>/etc/profile; chown 1000:50 /etc/shells",
    "cd /work; ln many/1 hard; ln -s /etc/passwd soft; mkfifo pipe; chmod 4750 many/2; touch -d 2001-02-03 many/3",
    "cd /work; echo again >>hard; echo $RANDOM >many/7; cp /usr/bin/env many/8; fallocate -l 5000 many/9; mktemp",
    "echo last >>/etc/profile; rm /work/many/10; rm -r /usr/share/moved /var/log; chmod 700 /usr/bin/env",
]


async def test_the_whole_file_system_is_the_same_after_each_loss(tmp_path, debian):  # noqa: F811
    images = {"insecure": [debian.partition("/")[0]]}
    with SnapshotRig(tmp_path, SHELL_SERVICE, image=debian, images=images) as rig:
        async with rig.connect() as fleet:
            rollout = await fleet.rollout()
            for changes in (CHANGES[:3], CHANGES[3:]):
                for change in changes:
                    assert (await rollout.exec(f"set -e; {change}")).exit_code == 0
                before = (await rollout.exec(LISTING)).stdout.splitlines()
                twin = await rollout.fork()
                rig.kill(rollout.node)
                rig.revive()
                for each in (rollout, twin):
                    assert (await each.exec(LISTING)).stdout.splitlines() == before
                await twin.close()
            assert (rollout.recoveries, len(before) > 2000) == (2, True)
