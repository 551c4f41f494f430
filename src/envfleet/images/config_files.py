"""The config files of buildah and skopeo, by their paths in a jail. Pure."""

import ipaddress
import json

from envfleet import image_mirrors, spec
from envfleet.images.seccomp import CAPABILITIES

STORAGE = "/storage"
RUN_STATE = "/run/storage"
PROGRAMS = "/programs"
WORK = "/var/tmp"
AUTH_FILE = "/run/auth.json"
SECCOMP_FILE = "/etc/containers/seccomp.json"
CERTIFICATES = "/etc/ssl/certs"
# A user namespace's root looks for these files in its home unless it is told where they are.
VARIABLES = {
    "PATH": f"{PROGRAMS}/bin",
    "LD_LIBRARY_PATH": f"{PROGRAMS}/lib",  # The programs name the folder in which they were installed.
    "HOME": "/run/home",
    "TMPDIR": WORK,
    "XDG_RUNTIME_DIR": "/run",
    "CONTAINERS_CONF": "/etc/containers/containers.conf",
    "CONTAINERS_STORAGE_CONF": "/etc/containers/storage.conf",
    "REGISTRY_AUTH_FILE": AUTH_FILE,
}
# The storage is the only source, so a Dockerfile cannot name a file as an image.
_POLICY = {
    "default": [{"type": "reject"}],
    "transports": {"containers-storage": {"": [{"type": "insecureAcceptAnything"}]}},
}
_STORAGE_CONF = f"""
[storage]
driver = "overlay"
graphroot = "{STORAGE}"
rootless_storage_path = "{STORAGE}"
runroot = "{RUN_STATE}"
"""
_CONTAINERS_CONF = f"""
[containers]
default_capabilities = {json.dumps(CAPABILITIES)}
default_sysctls = []
base_hosts_file = "none"
label = false
apparmor_profile = "unconfined"
[network]
network_backend = "netavark"
[engine]
cgroup_manager = "cgroupfs"
helper_binaries_dir = ["{PROGRAMS}/lib/podman"]
"""


def common_files() -> dict[str, str]:
    """What every jail has."""
    return {
        VARIABLES["CONTAINERS_STORAGE_CONF"]: _STORAGE_CONF,
        VARIABLES["CONTAINERS_CONF"]: _CONTAINERS_CONF,
        "/etc/containers/policy.json": json.dumps(_POLICY),
        "/etc/containers/registries.conf": 'unqualified-search-registries = ["docker.io"]\n',
        "/etc/passwd": f"root:x:0:0::{VARIABLES['HOME']}:/bin/false\n",
        "/etc/group": "root:x:0:\n",
        # buildah looks this name up several times a step, and would wait 10 seconds each time for a silent resolver.
        "/etc/hosts": "127.0.0.1 localhost\n::1 localhost\n",
        f"{VARIABLES['HOME']}/.keep": "",
        AUTH_FILE: "{}",
    }


def pull_files(key: str, images: spec.Images, logins: dict[str, dict[str, str]]) -> dict[str, str]:
    """What a pull of this reference has as well."""

    def place(location: str) -> str:
        host = location.partition("/")[0]
        insecure = is_loopback(host) or host in images.insecure
        return f"location = {json.dumps(location)}\ninsecure = {json.dumps(insecure)}\n"

    registry = key.partition("/")[0]
    tables = {registry: place(registry)}
    for source, mirror in image_mirrors.of_registries(images.mirrors).items():
        tables[source] = f"{place(source)}[[registry.mirror]]\n{place(mirror)}"
    return {
        "/etc/containers/registries.conf": "".join(f"[[registry]]\n{table}" for table in tables.values()),
        f"{CERTIFICATES}/spec.pem": images.certificates,
        AUTH_FILE: json.dumps({"auths": logins}),
    }


def address_of(registry: str) -> ipaddress.IPv4Address | None:
    """A registry's address, if it is named by one."""
    try:
        return ipaddress.IPv4Address(registry.partition(":")[0])
    except ValueError:
        return None


def is_loopback(registry: str) -> bool:
    """Whether a registry is on this machine, and so may speak plain HTTP."""
    address = address_of(registry)
    return address.is_loopback if address else registry.partition(":")[0] == "localhost"
