"""A reward that runs the Python which it is given as the completion, and a tool that does the same."""

import sqlite3
import textwrap

import envfleet


class Grader(envfleet.ShellTools, envfleet.Environment):
    def setup(self, task):
        self.database = sqlite3.connect(":memory:")

    @envfleet.tool
    def python(self, code: str):
        scope = {"self": self}
        exec(textwrap.dedent(code), scope)
        self.database.execute("select 1")  # Raises on any thread but that of `setup`.
        return scope["result"]

    def reward(self, completion, ground_truth):
        result = self.python(completion)
        envfleet.log_env(self.rollout_id, repr(result))
        return float(result == ground_truth)
