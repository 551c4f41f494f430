import os
import sys

import pytest

pytest.register_assert_rewrite("lab.episodes", "lab.harbor_example", "lab.helpers", "lab.reach")


def need_root():
    if sys.platform != "linux" or os.geteuid():
        pytest.skip("the labs need root on Linux")


@pytest.fixture(scope="module")
def world():
    need_root()
    from lab.world import Lab

    with Lab() as lab:
        yield lab


@pytest.fixture
def lab(world):
    """The module's simulated AWS, with no faults and with the instances of earlier tests ended and left out."""
    world.reset()
    return world


@pytest.fixture(scope="module")
def cluster():
    need_root()
    from lab.kube.world import KubeLab

    with KubeLab() as lab:
        yield lab


@pytest.fixture
def kube(cluster):
    """The module's Kubernetes, with the pods of earlier tests removed."""
    cluster.reset()
    return cluster
