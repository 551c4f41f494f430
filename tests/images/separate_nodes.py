"""Nodes that share no images, as those on different machines do not."""

from envfleet.system.home import cache
from rig import Rig


class SeparateNodes(Rig):
    """Each node has a cache of its own, and so its own images. They share only crun, buildah and skopeo."""

    def start_node(self, *args, **options):
        (own := self.folder / f"cache{len(self.nodes)}").mkdir()
        (cache() / "programs").mkdir(exist_ok=True)
        (own / "programs").symlink_to(cache() / "programs")
        self.prefix = self.prefix_for(own)
        try:
            return super().start_node(*args, **options)
        finally:
            self.prefix = []

    def prefix_for(self, cache):
        return ["env", f"ENVFLEET_CACHE={cache}"]
