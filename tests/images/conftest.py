import os
import shutil

import pytest

from images import bases
from images.stores import Front, Stores


@pytest.fixture(scope="session")
def registry(tmp_path_factory):
    """A registry on loopback. See `bases.Registry`."""
    missing = [name for name in ("docker-registry", "mmdebstrap", "busybox") if not shutil.which(name)]
    if os.geteuid() or missing:
        reason = f"images need root, and these programs: {missing}"
        pytest.fail(reason) if os.environ.get("ENVFLEET_TEST_SANDBOX") else pytest.skip(reason)
    folder = tmp_path_factory.mktemp("registry")
    with bases.Registry(folder) as running:
        yield running
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def debian(registry):
    """The reference of a small Debian 12, with apt, su, tmux and ps."""
    return registry.push("debian", bases.debian(), config={"Cmd": ["bash"]})


@pytest.fixture(scope="session")
def busybox(registry):
    """The reference of a static BusyBox, with no bash and no libc."""
    return registry.push("busybox", bases.busybox(), config={"Cmd": ["sh"]})


@pytest.fixture
async def stores(registry, tmp_path):
    """See `Stores`."""
    made = Stores(tmp_path / "stores")
    yield made
    await made.close()
    shutil.rmtree(made.folder, ignore_errors=True)


@pytest.fixture
def front(registry):
    """See `Front`."""
    made = Front(registry)
    yield made
    made.close()
