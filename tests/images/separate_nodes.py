"""Nodes that share no images, as those on different machines do not."""

from envfleet.system.home import cache
from rig import Rig


class SeparateNodes(Rig):
    """Each node has a cache of its own, and so its own images. They share only crun, buildah and skopeo."""

    def start_node(self, *args, **options):
        (own := self.folder / f"cache{len(self.nodes)}").mkdir()
        (cache() / "programs").mkdir(exist_ok=True)
        (own / "programs").symlink_to(cache() / "programs")
        self.prefix = ["env", f"ENVFLEET_CACHE={own}"]
        return super().start_node(*args, **options)
