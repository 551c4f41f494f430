"""What buildah's log tells of a build: its steps, and the images that it asks for. Pure.

buildah alone reads the Dockerfile. It is never let pull, so we learn a base's name when it comes to need that base.
"""

import re

_STEP = re.compile(r"(?:\[\d+/\d+\] )?STEP \d+(?:/\d+)?: (.*)")
_FROM = re.compile(r"FROM (?:--platform=\S+ )?(\S+)(?: AS (\S+))?")
_FLAGS = re.compile(r"(?i)(?:COPY|RUN)((?: +--\S+)+)")
_MISSING = re.compile(
    r"from=(\S+): no stage or image found with that name|creating build container: (\S+): image not known$"
)


class BuildLog:
    """Reads one run of buildah, line by line. `step` is the line of the step that is under way."""

    def __init__(self) -> None:
        self.step = ""
        self._stages = {"scratch"}

    def images_in(self, line: str) -> list[str]:
        """Take the next line, and return the names of the images that it shows the build to need."""
        if line.startswith("Error: "):
            missing = _MISSING.search(line)
            names = [missing[1] or missing[2]] if missing else []
            return [name for name in names if not name.isdecimal() and name not in self._stages]
        if not (step := _STEP.fullmatch(line)):
            return []
        self.step = line
        if base := _FROM.fullmatch(step[1]):
            names = [] if base[1] in self._stages or base[1].isdecimal() else [base[1]]
            self._stages.add(base[2] or "scratch")
            return names
        # A plain word may be a stage, and a variable is not shown expanded. If either is an image, an error says so.
        flags = _FLAGS.match(step[1])
        sources = re.findall(r"\bfrom=([^\s,]+)", flags[1]) if flags else []
        return [name for name in sources if re.search("[:/]", name) and not re.search("[$\"']", name)]
