"""A node's part in snapshots: finding what a rollout has changed, and putting a snapshot into a new box."""
