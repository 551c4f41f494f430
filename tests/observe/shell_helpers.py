"""What the tests of the shell toolset share."""

import psutil

# Four jobs that leave their group, session, parent or variables. It ends when each has written its pid to `pids`.
ESCAPING_JOBS = """
job='echo $$ >> pids; exec sleep 1000'; : > pids
timeout 1000 sh -c "$job" &
setsid sh -c "$job" &
(env -i setsid /bin/sh -c "$job" &)
(set -m; sh -c "$job" &)
until [ $(wc -l < pids) = 4 ]; do sleep 0.01; done"""


def gone(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
