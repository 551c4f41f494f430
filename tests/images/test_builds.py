"""Images built from Dockerfiles, by the real buildah."""

import pytest

from envfleet.spec import SHELL_SERVICE
from rig import Rig
from support import write_files

pytestmark = [pytest.mark.slow, pytest.mark.images]


async def test_a_box_is_made_of_a_build(tmp_path, busybox):
    dockerfile = f"""\
ARG BASE={busybox}
FROM $BASE AS first
ARG WORD=made
RUN <<END
mkdir /out
echo $WORD >/out/word
chown 5:6 /out/word
END
FROM {busybox}
COPY --from=first /out /out
COPY note /note
RUN rm /bin/vi && cat /proc/self/uid_map >/ids
WORKDIR /out
"""
    folder = write_files(tmp_path / "context", {"Dockerfile": dockerfile, "note": "copied\n"})
    with Rig(tmp_path / "rig", SHELL_SERVICE, image=str(folder)) as rig:
        async with rig.connect() as fleet, fleet.rollout() as rollout:
            done = await rollout.exec("cat word /note; stat -c %u:%g word /note /ids; test ! -e /bin/vi; cat /ids")
            assert done.stdout.startswith("made\ncopied\n5:6\n0:0\n0:0\n"), done
