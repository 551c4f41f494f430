"""Writes small Harbor tasks."""

from support import write_files

PASSES_IF = "#!/bin/sh\nif {}; then echo 1; else echo 0; fi > /logs/verifier/reward.txt\n"


def write_task(folder, settings="", *, image="base", environment="", passes_if="test -f /done", **files):
    """A task that `touch /done` solves. `files` replace `test` and `solve`, or add to them. None leaves one out."""
    named = {"test": "tests/test.sh", "solve": "solution/solve.sh"}
    header = f'[environment]\ndocker_image = "{image}"\n' if image else "[environment]\n"
    contents = {
        "task.toml": f"{settings}\n{header}{environment}\n",
        "instruction.md": "Make /done.\n",
        "tests/test.sh": PASSES_IF.format(passes_if),
        "solution/solve.sh": "#!/bin/sh\ntouch /done\n",
    } | {named.get(name, name): text for name, text in files.items()}
    return write_files(folder, {name: text for name, text in contents.items() if text is not None})
