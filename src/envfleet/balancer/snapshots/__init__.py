"""A balancer's part in snapshots: it stores each rollout's state before a reply passes, and restores it elsewhere."""
