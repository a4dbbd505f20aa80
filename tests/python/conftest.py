import gc
import signal

import older_pytorch
import pytest
import torch

from spotweld._tools import testing


def pytest_collection_modifyitems(items):
    for item in items:
        if reason := older_pytorch.reason_to_fail(item.name):
            item.add_marker(pytest.mark.xfail(reason=f"PyTorch {torch.__version__}: {reason}"))


@pytest.fixture(autouse=True, scope="session")
def quick_collections():
    """Dynamo and many tests collect garbage, which would walk all that PyTorch and transformers have imported."""
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(autouse=True, scope="session")
def own_disk_cache(tmp_path_factory):
    """Tests, and the processes that they start, stay out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPOTWELD_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def fresh_compiler():
    """Counts of compilations and warnings then depend on no other test."""
    torch.compiler.reset()
    testing.clear_cache()
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def interruptible():
    """A process that a shell starts in the background ignores SIGINT."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, handler)
