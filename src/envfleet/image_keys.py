"""The key by which a fleet knows an image: its reference in full, or for a build a digest of its folder."""

BUILD_PREFIX = "build@"  # No reference begins so.


def is_build(key: str) -> bool:
    """Whether this is the key of an image that is built from a folder."""
    return key.startswith(BUILD_PREFIX)
