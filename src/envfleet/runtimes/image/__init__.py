"""Image boxes: containers with a writable `/` and root inside, which crun runs."""
