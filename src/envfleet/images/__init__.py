"""A node's container images: fetching the programs that handle them, pulling, building and keeping them."""
