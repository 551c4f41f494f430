"""Has libseccomp compile a box's seccomp rules, as a tree.

The kernel runs a new filter once for every system call that there is, and each command gets a new one. crun would
compile the same rules as one long list, with which that takes nearly half of a command's CPU time.
"""

import ctypes
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

# From seccomp.h.
_ALLOW, _FAIL_WITH = 0x7FFF0000, 0x00050000
_COMPARISONS = {"SCMP_CMP_NE": 1, "SCMP_CMP_EQ": 4, "SCMP_CMP_MASKED_EQ": 7}
_OPTIMIZE, _AS_TREE = 8, 2
_UNKNOWN_CALL = -1


class _Comparison(ctypes.Structure):
    """A `scmp_arg_cmp`."""

    _fields_ = [("index", ctypes.c_uint), ("op", ctypes.c_int), ("value", ctypes.c_uint64), ("two", ctypes.c_uint64)]


def compiled(rules: Mapping[str, Any], library: Path) -> bytes:
    """The BPF program for what `seccomp.rules` gave. This blocks. Raises OSError."""
    seccomp = ctypes.CDLL(str(library))
    seccomp.seccomp_init.restype = ctypes.c_void_p
    context = ctypes.c_void_p(seccomp.seccomp_init(_action(rules["defaultAction"], rules["defaultErrnoRet"])))

    def call(function: str, *args: object) -> None:
        if (result := getattr(seccomp, function)(context, *args)) < 0:
            raise OSError(-result, f"{function}: {os.strerror(-result)}")

    try:
        call("seccomp_attr_set", _OPTIMIZE, _AS_TREE)
        for name in rules["architectures"][1:]:  # It begins with the first, which is this machine's own.
            call(
                "seccomp_arch_add", seccomp.seccomp_arch_resolve_name(name.removeprefix("SCMP_ARCH_").lower().encode())
            )
        for rule in rules["syscalls"]:
            action, conditions = _action(rule["action"], rule.get("errnoRet", 0)), rule.get("args", [])
            comparisons = (_Comparison * len(conditions))(*map(_comparison, conditions))
            for name in rule["names"]:
                if (number := seccomp.seccomp_syscall_resolve_name(name.encode())) != _UNKNOWN_CALL:
                    call("seccomp_rule_add_array", action, number, len(conditions), comparisons)
        with open(os.memfd_create("filter"), "rb") as program:
            call("seccomp_export_bpf", program.fileno())
            program.seek(0)
            return program.read()
    finally:
        seccomp.seccomp_release(context)


def _action(name: str, error: int) -> int:
    return {"SCMP_ACT_ALLOW": _ALLOW, "SCMP_ACT_ERRNO": _FAIL_WITH | error}[name]


def _comparison(condition: Mapping[str, Any]) -> _Comparison:
    return _Comparison(condition["index"], _COMPARISONS[condition["op"]], condition["value"], condition["valueTwo"])
