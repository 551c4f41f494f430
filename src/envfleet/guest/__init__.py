"""The code that runs inside a box, beside the environment's own. It uses the standard library alone."""
