"""The bash code by which a shell in an image box gets what /etc/profile and ~/.bashrc set up. Pure.

Those files often return at once unless the shell is interactive, and may print, read, `exit` or `exec`. So another,
interactive bash reads them and lists what it then has, and the shell takes that over.
"""

import shlex
from collections.abc import Sequence

from envfleet.shell.programs import SYSTEM_FOLDERS

PROFILE_SECONDS = 20

# Debian's /etc/profile replaces the image's PATH. Its folders are put back, after those added before the system's.
_RESTORE_PATH = f"""
if [[ :$PATH: != *":$__envfleet_path:"* ]]; then
    IFS=: builtin read -r -a __envfleet_folders <<<"$PATH";
    __envfleet_place=before __envfleet_before= __envfleet_after=;
    for __envfleet_folder in "${{__envfleet_folders[@]}}"; do
        case $__envfleet_folder in {"|".join(SYSTEM_FOLDERS)}) __envfleet_place=after;; esac;
        if [[ :$__envfleet_path: == *":$__envfleet_folder:"* ]]; then :;
        elif [[ $__envfleet_place == before ]]; then __envfleet_before+=$__envfleet_folder:;
        else __envfleet_after+=:$__envfleet_folder; fi;
    done;
    PATH=$__envfleet_before$__envfleet_path$__envfleet_after;
fi
"""
# Of the variables that are not exported, those that bash itself has set are left out. So is the folder, since the
# shell starts in the workspace, and aliases such as `rm -i`, whose question nobody could answer.
_LIST = """
builtin unalias cp mv rm; builtin export -n PWD OLDPWD SHLVL PS1;
for __envfleet_name in $(builtin compgen -v); do
    case $__envfleet_name in __envfleet_*|BASH_*|OLDPWD|PIPESTATUS|PROMPT_COMMAND|REPLY) continue;; esac;
    [[ " $__envfleet_known " == *[[:space:]]$__envfleet_name[[:space:]]* ]] || builtin declare -p "$__envfleet_name";
done;
builtin export -p; builtin declare -f; builtin alias -p; builtin umask -p; builtin printf '\\0'
"""


def entering(workspace: str) -> str:
    """Steps that take a shell from `/` to the workspace. The model may have removed that, and still needs a shell."""
    return f"builtin cd -- {shlex.quote(workspace)} 2>/dev/null; builtin unset OLDPWD;"


def loading(bash: Sequence[str], seconds: float | None, with_bashrc: bool = True) -> str:
    """Steps for a shell that `bash` started. With `seconds`, it goes on without the profile after that long."""
    interactive = shlex.join([*bash, "--norc", "--noprofile", "+m", "-i", "-c", _reading(with_bashrc)])
    limit = "" if seconds is None else f"-t {seconds:g}"
    steps = [
        "if [[ -r /etc/profile || -r ~/.bashrc ]]; then",
        f"if IFS= builtin read -r -d '' {limit} __envfleet_profile < <(exec {interactive} </dev/null); then",
        # Functions for completion are written with extended patterns.
        'builtin shopt -s extglob; builtin eval -- "$__envfleet_profile"; builtin shopt -u extglob;',
        "builtin shopt -s expand_aliases;",
        "fi; builtin unset __envfleet_profile;",
        "fi >/dev/null 2>&1; builtin :;",
    ]
    return " ".join(steps)


def _reading(with_bashrc: bool) -> str:
    """The one line on which the interactive bash reads the files and lists what it then has."""
    script = f"""
    builtin unset HISTFILE;
    __envfleet_path=$PATH __envfleet_known=$(builtin compgen -v);
    {{
        [[ ! -r /etc/profile ]] || . /etc/profile;
        {_RESTORE_PATH};
        {"[[ ! -r ~/.bashrc ]] || . ~/.bashrc;" if with_bashrc else ""}
    }} >/dev/null;
    builtin set +eu; IFS=$' \\t\\n';
    {_LIST}
    """
    return " ".join(script.split())
