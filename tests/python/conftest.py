import pytest
import torch

from spotweld import _testing


@pytest.fixture(autouse=True)
def fresh_compiler():
    """Counts of compilations and warnings then depend on no other test."""
    torch.compiler.reset()
    _testing.clear_cache()
    torch.manual_seed(0)
    with torch.no_grad():
        yield
