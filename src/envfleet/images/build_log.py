"""What buildah's log tells of a build: its step, and an image that it lacks. Pure.

buildah alone reads the Dockerfile. It is never let pull, so we learn a base's name when it fails for want of that base.
"""

import re

_STEP = re.compile(r"(?:\[\d+/\d+\] )?STEP \d+(?:/\d+)?: (.*)")
_FROM = re.compile(r"(?:^|: )FROM (?:--platform=\S+ )?(\S+)")
_NO_BASE = re.compile(r"Error: creating build container: .*image not known")
_NO_SOURCE = re.compile(r"Error: .*(?:from=(\S+): no stage or image found with that name|: (\S+): image not known)")


class BuildLog:
    """Reads one run of buildah, line by line.

    `step` is the line of the step that is under way. `missing` is the image whose absence ended the run, or "".
    """

    def __init__(self) -> None:
        self.step = self.missing = ""

    def add(self, line: str) -> None:
        """Take the next line."""
        if _STEP.fullmatch(line):
            self.step, self.missing = line, ""
        elif _NO_BASE.match(line) and (base := _FROM.search(self.step)):
            self.missing = base[1]
        elif source := _NO_SOURCE.match(line):
            name = source[1] or source[2]
            self.missing = "" if name.isdecimal() else name  # A number is a stage.
