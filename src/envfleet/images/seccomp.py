"""What root may do in a box or a build: its capabilities, and its filter on system calls."""

import errno
import json
import platform
from collections.abc import Collection
from pathlib import Path
from typing import Any

# Docker's, without MKNOD and NET_RAW, which mean nothing to a user namespace that owns no network.
CAPABILITIES = tuple(
    f"CAP_{name}"
    for name in (
        *("AUDIT_WRITE", "CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "NET_BIND_SERVICE"),
        *("SETFCAP", "SETGID", "SETPCAP", "SETUID", "SYS_CHROOT"),
    )
)
# Podman's list allows these and Docker's does not. A namespace of its own would give root every capability there.
_ALSO_REFUSED = ("keyctl", "mount", "pivot_root", "setns", "umount", "umount2", "unshare")
_NEW_NAMESPACES = 0x7E020000
# Each processor as the profile's conditions name it, and its kinds of program as libseccomp does. x32 is left out:
# hardly any kernel runs it, and the kernel compiles the filter anew for every command.
_PROCESSORS = {
    "x86_64": ("amd64", "SCMP_ARCH_X86_64", "SCMP_ARCH_X86"),
    "aarch64": ("arm64", "SCMP_ARCH_AARCH64", "SCMP_ARCH_ARM"),
}


def rules(profile: Path, capabilities: Collection[str] = CAPABILITIES) -> dict[str, Any]:
    """The `linux.seccomp` of an OCI configuration, from a profile in Docker's format."""
    stock = json.loads(profile.read_bytes())
    processor, *architectures = _PROCESSORS[platform.machine()]
    # A filter cannot read the flags of clone3. That is left to the default, ENOSYS, so programs fall back on clone.
    replaced = {*_ALSO_REFUSED, "clone", "clone3"}
    kept = [
        {key: rule[key] for key in ("action", "args", "errnoRet") if rule.get(key)} | {"names": names}
        for rule in stock["syscalls"]
        if _applies(rule, processor, set(capabilities)) and (names := sorted(set(rule["names"]) - replaced))
    ]
    no_namespaces = {"index": 0, "value": _NEW_NAMESPACES, "valueTwo": 0, "op": "SCMP_CMP_MASKED_EQ"}
    return {
        "defaultAction": stock["defaultAction"],
        "defaultErrnoRet": stock["defaultErrnoRet"],
        "architectures": architectures,
        "syscalls": [
            *kept,
            {"names": ["clone"], "action": "SCMP_ACT_ALLOW", "args": [no_namespaces]},
            {"names": list(_ALSO_REFUSED), "action": "SCMP_ACT_ERRNO", "errnoRet": errno.EPERM},
        ],
    }


def _applies(rule: dict[str, Any], processor: str, capabilities: set[str]) -> bool:
    includes, excludes = rule.get("includes") or {}, rule.get("excludes") or {}
    if processor not in includes.get("arches", [processor]) or processor in excludes.get("arches", []):
        return False
    return capabilities.issuperset(includes.get("caps", [])) and capabilities.isdisjoint(excludes.get("caps", []))
