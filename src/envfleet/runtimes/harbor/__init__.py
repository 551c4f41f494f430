"""Harbor's tasks as an environment, which the node's agent plays in image boxes."""

from envfleet.runtimes.harbor.tasks import HarborTasks

__all__ = ["HarborTasks"]
