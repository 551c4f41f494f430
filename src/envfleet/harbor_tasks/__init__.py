"""Reads Harbor's task folders, as they are, for the launcher and the nodes alike. Runs none of their code."""

from envfleet.harbor_tasks.listing import is_task_set
from envfleet.harbor_tasks.variables import variables_to_pass

__all__ = ["is_task_set", "variables_to_pass"]
