"""Loses rollouts' servers, and says what became of the rollouts."""

import contextlib
import os
from pathlib import Path

import psutil
import pytest

from envfleet import RolloutLost
from support import eventually

STATEFUL = Path(__file__).parent / "stateful"
SHELL_STATE = r"""
mkdir -p 'a b/c' d; cd 'a b'; pushd c >/dev/null; pushd ../../d >/dev/null
plain='two
lines "and" $quotes'; export shown=é$'\xff'; declare -i number=4; declare -a list=(a 'b c' [7]=$'\n')
declare -A table=([x]=1 ['y z']=2); declare -x unset_yet; declare -n pointer=plain; readonly fixed=1; export UID
unset SHLVL; PATH=$PATH:/extra; set -- one 'two three'
shopt -s extglob nullglob expand_aliases; set -o pipefail -f; umask 027; ulimit -Sn 500; ulimit -Hn 600
alias -- ll='echo '"'"'long
list'"'" -='cd -'; trap 'echo "it'"'"'s a signal"' USR1
"""
SHELL_FUNCTIONS = "greet() { case $1 in @(a|b)) cat <<EOF\nhi $1\nEOF\nesac; }; export -f greet; (exit 7)"
SHOW_SHELL = r"""
echo $? "$#:$2" ${PWD##*/} ${OLDPWD##*/} "${DIRSTACK[@]##*/}" ${SHLVL-none} ${PATH##*:} "${table[y z]}"
declare -p plain shown number list unset_yet pointer fixed UID; bash -c 'echo "$shown"' 2>/dev/null
alias; greet a; declare -F; umask; ulimit -Sn; ulimit -Hn; echo $- $SHELLOPTS $BASHOPTS; trap -p USR1
"""


async def bash(rollout, command):
    return (await rollout.call("bash", {"command": command})).text


async def run(rollout, code, tool="run"):
    result = await rollout.call(tool, {"code": code})
    assert not result.is_error, result.text
    return result.text


def processes_of(rig):
    return [each for node in rig.nodes if node.poll() is None for each in psutil.Process(node.pid).children(True)]


async def kill_where(rig, is_wanted):
    """Kill those of the nodes' processes that are wanted, of which there must be one."""
    found = []
    for process in processes_of(rig):
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [process] if is_wanted(process) else []
    assert found
    for process in found:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    await eventually(lambda: not set(found) & set(processes_of(rig)))


async def lose(rig, rollout):
    """Kill the server of a class that has the tool `take_name`."""
    await rollout.call("take_name", {"name": (name := os.urandom(6).hex())})
    await kill_where(rig, lambda process: process.name() == name)


async def why_unsaved(rollout):
    """The message with which a rollout is lost, once its server has been killed."""
    with pytest.raises(RolloutLost) as raised:
        await rollout.call("bash", {"command": "true"})
    assert raised.value.reason == "unsaved", raised.value
    return raised.value.message
