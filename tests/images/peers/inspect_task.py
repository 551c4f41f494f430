"""A task for `inspect eval`. The mock model runs each sample's input in its box, and answers with what that printed."""

import os
import signal
from pathlib import Path

from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, solver, use_tools
from inspect_ai.tool import bash


def reply(messages, *_):
    if messages[-1].role == "tool":
        output = ModelOutput.from_content("mockllm/model", messages[-1].text)
    else:
        output = ModelOutput.for_tool_call("mockllm/model", "bash", {"command": messages[-1].text})
    output.usage = ModelUsage()  # Or Inspect would download a tokenizer to count with.
    return output


@solver
def disturb(folder):
    async def solve(state, generate):
        if state.sample_id == "dockerfile":  # The next sample must still get the image that this one has.
            Path(folder, "Dockerfile").write_text("broken")
        if state.sample_id == "killed":
            os.kill(int(os.environ["NODE_PID"]), signal.SIGKILL)
        return state

    return solve


@task
def boxes(folder: str, image: str):
    def sample(name, command, target, config, **more):
        return Sample(command, id=name, target=target, sandbox=("envfleet", config), **more)

    samples = [
        sample("dockerfile", "whoami; pwd", "worker\n/work", f"{folder}/Dockerfile"),
        sample("again", "whoami", "worker", f"{folder}/Dockerfile"),
        sample("image", "cat a b", "12", image, files={"a": "1"}, setup="#!/bin/sh\necho 2 > b"),
        sample("compose", "echo $LEVEL $PWD $(id -u)", "7 /new 1", f"{folder}/compose.yaml", metadata={"level": 7}),
        sample("killed", "cat note", "alive", image, files={"note": "alive"}),
    ]
    solvers = [disturb(folder), use_tools(bash()), generate()]
    return Task(samples, solver=solvers, scorer=includes(), model=get_model("mockllm/model", custom_outputs=reply))
