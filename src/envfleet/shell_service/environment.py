"""The environment of a spec that names none: a plain sandbox service."""

from envfleet.environment import Environment
from envfleet.shell import ShellTools


class Shell(ShellTools, Environment):
    """A shell and its files, with no task and no reward."""

    shell_lasting = True
