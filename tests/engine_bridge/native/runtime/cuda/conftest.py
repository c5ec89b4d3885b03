from importlib.util import find_spec

import numpy as np
import pytest

if not find_spec("triton"):
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(autouse=True)
def quiet_padding():
    """Padding rows hold anything, and the interpreter's numpy would warn of each overflow."""
    with np.errstate(all="ignore"):
        yield
