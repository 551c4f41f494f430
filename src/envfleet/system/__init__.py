"""This machine's folders, processes and tasks, as every part of envfleet uses them."""
