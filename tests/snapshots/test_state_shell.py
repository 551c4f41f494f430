"""A lasting shell that has been saved and resumed cannot be told from one that never was."""

import contextlib
import random
import shlex
import sys

import pytest

from envfleet.errors import Unsaveable
from envfleet.shell.lasting import LastingShell

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs a recent bash")

# Each is a command that leaves the shell in an unusual state, and one that shows that state.
STATES = {
    "set -a; one=1": "two=2; bash -c 'echo $one $two'",
    "set -o pipefail; export SHELLOPTS": "bash -c 'echo $SHELLOPTS'",
    "set -v; false": "echo $?",
    "set -o posix; alias a=b; trap 'echo x' USR1": "alias; trap -p USR1; echo $SHELLOPTS",
    "set -euo pipefail; word=1; false": "echo $? $word $- $SHELLOPTS",
    "trap 'echo step' DEBUG": "echo one; echo two",
    "trap 'echo failed' ERR; trap '' INT; trap 'echo bye' EXIT": "false; trap -p INT; exit",
    "trap - ERR": "trap -p ERR",
    "IFS=:; set -C; unset PATH HOME PWD": 'echo "$IFS" $- ${PATH-a} ${HOME-b} ${PWD-c}',
    "export LC_ALL=C.UTF-8; word=héé": "echo ${#word} $word",
    "cd() { echo no; }; declare() { :; }; printf() { :; }; word=1; readonly -f cd": "cd; echo $word; unset -f cd",
    "my-function.x() { local -n a=$1; echo $'\\n}' \"$(case x in x) echo;; esac)\"; }": "my-function.x b",
    "[[ abc =~ (b)(c) ]]; getopts a: o -a 1; read <<< text": "echo ${BASH_REMATCH[2]} $OPTIND $OPTARG $REPLY",
    "declare -u upper=a; declare -a none=(); declare -A blank": "upper+=b; declare -p upper none blank",
    "mkdir -p $'new\\nline' real; ln -sfn real link; cd link; pushd ../new?line": "dirs; popd; cd -",
    "set -- '' '*'; shopt -s failglob; GLOBIGNORE='*'": 'echo $# "$2"; shopt dotglob',
}
PIECES = ["'", '"', "\\", "$", "$'", "\n", "\ndeclare -x a=", " ", "=", ")", "]", "`", "é", "\x01", "\x7f", "!", "x"]


@pytest.fixture
def new_shell():
    with contextlib.ExitStack() as shells:

        def make():
            shell = shells.enter_context(contextlib.closing(LastingShell()))
            shell.keep_state(list)
            return shell

        yield make


def run(shell, command, folder):
    return shell.run(command, folder, 60, 10**6)


def resumed(shell, new_shell, folder):
    part = shell.save(folder, [])
    assert shell.save(folder, []) == part
    (copy := new_shell()).resume(part, folder, [])
    return copy


@pytest.mark.parametrize("command", STATES)
def test_an_unusual_state_comes_back_and_saving_leaves_no_trace(command, new_shell, tmp_path):
    never_saved, saved = new_shell(), new_shell()
    assert run(never_saved, command, tmp_path) == run(saved, command, tmp_path)
    copy = resumed(resumed(saved, new_shell, tmp_path), new_shell, tmp_path)
    expected = run(never_saved, STATES[command], tmp_path)
    assert [run(shell, STATES[command], tmp_path) for shell in (saved, copy)] == [expected] * 2
    assert run(new_shell(), STATES[command], tmp_path) != expected


def test_any_text_comes_back_in_variables_arrays_aliases_and_arguments(new_shell, tmp_path):
    chance, shell = random.Random(15), new_shell()
    texts = [shlex.quote("".join(chance.choices(PIECES, k=chance.randint(1, 8)))) for _ in range(100)]
    steps = (f"v{n}={text}; list+=({text}); table[{n}]={text}; alias a{n}={text}" for n, text in enumerate(texts))
    assert run(shell, f"declare -A table; set -- {' '.join(texts)}\n" + "\n".join(steps), tmp_path) == ""
    show = 'printf "%q\\n" "$@" "${list[@]}"; for n in {0..99}; do declare -p v$n; echo "${table[$n]}"; done; alias'
    assert run(resumed(shell, new_shell, tmp_path), show, tmp_path) == run(shell, show, tmp_path)


def test_a_boxs_folder_is_replaced_by_the_new_ones(new_shell, tmp_path):
    old, new = tmp_path / "Jürgen's $boxes/1", tmp_path / "Jürgen's $boxes/22"
    for folder in (old, new):
        (folder / "sub").mkdir(parents=True)
    run(shell := new_shell(), "top=$PWD; cd sub", old)
    (copy := new_shell()).resume(shell.save(old, [str(old)]), new, [str(new)])
    assert run(copy, 'pwd -P; echo "$top"', new) == f"{new}/sub\n{new}\n"
    with pytest.raises(Unsaveable, match="needs quoting"):
        new_shell().resume(shell.save(old, [str(old)]), tmp_path, [str(tmp_path)])


def test_a_shell_that_holds_too_much_goes_on_unsaved(new_shell, tmp_path):
    run(shell := new_shell(), "printf -v large %5000000s; false", tmp_path)
    with pytest.raises(Unsaveable, match="4 MiB"):
        shell.save(tmp_path, [])
    assert run(shell, "echo $? ${#large}; unset large", tmp_path) == "1 5000000\n"
    assert shell.save(tmp_path, [])


def test_a_shell_that_does_not_come_back_as_it_was_is_refused(new_shell, tmp_path):
    run(shell := new_shell(), "mkdir sub; cd sub", tmp_path)
    part = shell.save(tmp_path, [])
    (tmp_path / "sub").rmdir()
    with pytest.raises(Unsaveable, match="its shell's folders could not be set again"):
        new_shell().resume(part, tmp_path, [])
