"""What a rollout's image box is to be."""

from dataclasses import dataclass, field

from envfleet.images.image import ImageSource


@dataclass(frozen=True)
class BoxPlan:
    """One image box. A limit that is None is the spec's, and an empty `user` or `workdir` is the image's.

    `verifier` is a box that takes its place when the rollout is graded.
    """

    image: ImageSource
    cpus: float | None = None
    memory: int | None = None
    disk: int | None = None
    network: bool = True
    variables: dict[str, str] = field(default_factory=dict)
    user: str = ""
    workdir: str = ""
    verifier: "BoxPlan | None" = None

    def with_verifier(self) -> list["BoxPlan"]:
        """This box, and the verifier's if there is one."""
        return [self, self.verifier] if self.verifier else [self]
