"""Runs a command as an ordinary user, who exists only in the command's own mounts: `laptop.py FOLDER COMMAND...`.

FOLDER/home is the user's. The other folders in FOLDER are made here, and FOLDER/subuid is the user's /etc/subuid.
"""

import os
import sys
from pathlib import Path

from boxes.container import cover
from envfleet.guest import linux

USER, UID = "visitor", 42420
SUBORDINATE = f"{USER}:3000000:65536\n"


def main(folder, *command):
    folder, cache = Path(folder), Path(os.environ["ENVFLEET_CACHE"])
    linux.call("unshare", linux.NEWNS)
    linux.mount("none", "/", None, linux.REC | linux.PRIVATE)
    for name in ("home", "home/cache", "home/cache/programs"):
        (folder / name).mkdir(exist_ok=True)
        os.chown(folder / name, UID, UID)
    linux.bind(str(cache / "programs"), str(folder / "home/cache/programs"))  # Saves fetching them again.
    needed = [Path(path).resolve() for path in (sys.base_prefix, sys.prefix, __file__)]
    for above in sorted({parent for path in needed for parent in path.parents}):
        if not above.stat().st_mode & 1:
            cover(above, folder)
            above.chmod(0o755)
    cover("/etc", folder)
    for name, line in {"passwd": f"{USER}:x:{UID}:{UID}::{folder}/home:/bin/sh", "group": f"{USER}:x:{UID}:"}.items():
        with open(f"/etc/{name}", "a") as file:
            print(line, file=file)
    for name in ("subuid", "subgid"):
        Path("/etc", name).write_text((folder / "subuid").read_text())
    variables = {"HOME": f"{folder}/home", "ENVFLEET_CACHE": f"{folder}/home/cache", "PATH": "/usr/bin:/bin"}
    variables |= {name: value for name, value in os.environ.items() if "CERT" in name}
    os.chdir(folder / "home")
    os.execvpe("setpriv", ["setpriv", f"--reuid={UID}", f"--regid={UID}", "--clear-groups", *command], variables)


if __name__ == "__main__":
    main(*sys.argv[1:])
