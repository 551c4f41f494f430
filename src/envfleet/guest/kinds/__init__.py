"""One module for each kind of Python environment. Each has a `load(folder)` that gives its `Kind`."""
