"""A folder for PYTHONPATH, whose sitecustomize.py every Python that a reward starts runs first."""
