"""A network for each box. Its packets leave by a tun device, and the agent carries on those that are allowed."""
