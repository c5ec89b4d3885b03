import pytest
import torch


@pytest.fixture(autouse=True)
def _one_thread():
    """On tiny tensors a team of threads only spins, and on a busy machine for a long time."""
    torch.set_num_threads(1)
