import subprocess
import sys
from pathlib import Path

import envfleet

GRADER = Path(__file__).with_name("grader.py")


class Coder(envfleet.ShellTools, envfleet.Environment):
    """As people write them: whatever goes wrong in the tests, a timeout too, lowers the score and raises nothing."""

    def reward(self, completion, ground_truth, timeout, **extra):
        command = [sys.executable, GRADER, ground_truth]
        try:
            output = subprocess.run(command, cwd=self.workspace, capture_output=True, timeout=timeout).stdout
        except (subprocess.TimeoutExpired, OSError):
            output = b""
        envfleet.log_env(self.rollout_id, output.decode())
        return {"passed": float(output.count(b"pass"))}
