"""The numbers by which a shell command's processes are known, wherever they have moved.

A process can leave its group, its session and its parent, and drop its variables. It keeps its resource limits. So each
command has a mark: a number set as its limit on file locks, which Linux hands down to children and does not enforce.
That takes no privilege and no helper process, and tells apart the commands of rollouts that share a server.
"""

import os

_MARKS_FOR_A_SHELL = 2**32
_FIRST_SHELL = 2**29


def new_marks() -> range:
    """Marks that no other shell has. A shell for one command takes the first, and a lasting one's take the rest."""
    shell = _FIRST_SHELL + int.from_bytes(os.urandom(4)) % _FIRST_SHELL  # Not `random`: that is the user's.
    return range(shell * _MARKS_FOR_A_SHELL, (shell + 1) * _MARKS_FOR_A_SHELL)


def is_of_lasting_shell(limit: int) -> bool:
    """Whether a limit on file locks is the mark of a lasting shell's command."""
    shell, command = divmod(limit, _MARKS_FOR_A_SHELL)
    return shell >= _FIRST_SHELL and command > 0
