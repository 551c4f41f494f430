"""Which images to remove. Pure."""

import math
from collections import Counter
from collections.abc import Collection, Mapping

from envfleet.images.catalog import Catalog


def choose(catalog: Catalog, last_used: Mapping[str, float], in_use: Collection[str], excess: int) -> list[str]:
    """The ids of images whose removal, in this order, frees `excess` bytes or as many as can be freed.

    `last_used` is by image, and `in_use` are layers. An image counts as used whenever one that is built on it is, so
    the least recently used goes first, and then the steps and the base that nothing else needs.
    """
    chains = {image.id: catalog.chain(image.layer) for image in catalog.images.values()}
    layer_used = dict.fromkeys(catalog.under(in_use), math.inf)
    users: Counter[str] = Counter()
    for image, chain in chains.items():
        for layer in chain:
            layer_used[layer.id] = max(layer_used.get(layer.id, 0), last_used[image])
            users[layer.id] += 1
    used = {image: layer_used[chain[0].id] if chain else last_used[image] for image, chain in chains.items()}
    chosen = []
    for image in sorted(chains, key=lambda image: (used[image], -len(chains[image]), last_used[image])):
        if excess <= 0 or used[image] == math.inf:
            break
        chosen.append(image)
        for layer in chains[image]:
            users[layer.id] -= 1
            if not users[layer.id]:
                excess -= layer.size
    return chosen
