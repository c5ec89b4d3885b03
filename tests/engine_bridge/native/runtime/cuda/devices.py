"""The same tests run on a GPU in bfloat16, and without one in Triton's interpreter in float32."""

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if HAS_GPU else "cpu")
# The interpreter cannot compute in bfloat16.
DTYPE = torch.bfloat16 if HAS_GPU else torch.float32
TOLERANCE = 0.05 if HAS_GPU else 1e-4

NEEDS_GPU = [pytest.mark.gpu, pytest.mark.skipif(not HAS_GPU, reason="no CUDA device")]
