"""Nothing that it says repeats. It tells a test's server of each thing that it runs, and waits for that to answer."""

import os
import urllib.request

import envfleet


class Notes(envfleet.ShellTools, envfleet.Environment):
    def setup(self, task):
        self.notes, self.witness = [os.urandom(4).hex()], task.get("witness")
        self._tell("setup")
        return self.notes[0]

    @envfleet.tool
    def note(self, name: str) -> list[str]:
        self.notes.append(os.urandom(4).hex())
        with open(self.workspace / "notes", "a") as file:
            print(self.notes[-1], file=file)
        envfleet.log_env(self.rollout_id, name)
        self._tell(name)
        return self.notes

    @envfleet.tool(concurrent=True)
    def beside(self, name: str) -> str:
        self.notes.append(name)
        self._tell(name)
        return name

    @envfleet.tool
    def show(self) -> dict:
        written = (self.workspace / "notes").read_text().split() if (self.workspace / "notes").exists() else []
        return {"notes": self.notes, "written": written, "id": self.rollout_id}

    @envfleet.tool
    def die(self) -> None:
        os._exit(1)

    @envfleet.tool
    def hold_a_file(self, hold: bool) -> None:
        self.handle = open(os.devnull) if hold else None  # noqa: SIM115

    @envfleet.tool
    def hold_a_pipe(self) -> None:
        """No copy can be made of the process, though its state can be saved."""
        os.pipe()

    @envfleet.tool(terminal=True)
    def submit(self) -> str:
        return "done"

    def reward(self, completion, ground_truth):
        answer = self.workspace / "answer"
        return {"notes": len(self.notes), "answer": int(answer.read_text()) if answer.exists() else 0}

    def group_reward(self, rollout_ids, completions, ground_truths):
        return [{"is_first": rollout == self.rollout_id} for rollout in rollout_ids]

    def __getstate__(self):
        if "tell-of-saves" in self.notes:
            self._tell("save")
        return vars(self)

    def close(self):
        self._tell("close")

    def _tell(self, name):
        if self.witness:
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{self.witness}/{name}").close()
