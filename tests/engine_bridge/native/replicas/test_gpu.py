import pytest
import torch

from engine_bridge.native.runtime.gpu_status import gpu_readings
from engine_bridge.native.runtime.group import Group

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]


def test_a_reading_follows_the_gpus_memory():
    torch.cuda.empty_cache()
    readings = gpu_readings("cuda:0")
    before = next(readings)
    held = torch.empty(2**30, dtype=torch.uint8, device="cuda:0")
    after = next(readings)
    assert before.memory_used_bytes + held.numel() <= after.memory_used_bytes
    assert after.memory_used_bytes < after.memory_total_bytes
    assert 0 <= after.utilization <= 1 < after.power_watts


def test_an_nccl_group_of_one_gathers_its_row(tmp_path):
    group = Group(f"file://{tmp_path}/group", 0, 1, "cuda:0")
    try:
        assert group.gather([1, -(2**63), 3]) == [[1, -(2**63), 3]]
    finally:
        torch.distributed.destroy_process_group()
