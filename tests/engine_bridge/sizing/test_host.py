import resource

import psutil
import pytest

from engine_bridge.sizing.host import allowed_cpus, free_memory

LIMITED = {
    "version 2": {
        "proc/self/cgroup": "0::/",
        "sys/fs/cgroup/memory.max": "9000",
        "sys/fs/cgroup/memory.current": "5000",
        "sys/fs/cgroup/memory.stat": "anon 2000\nactive_file 1000\ninactive_file 2000",
        "sys/fs/cgroup/cpu.max": "150000 100000",
    },
    "memory.high alone": {
        "proc/self/cgroup": "0::/",
        "sys/fs/cgroup/memory.max": "max",
        "sys/fs/cgroup/memory.high": "9000",
        "sys/fs/cgroup/memory.current": "2000",
        "sys/fs/cgroup/cpu.max": "100000 100000",
    },
    "version 1, with a hidden ancestor's limit": {
        "proc/self/cgroup": "5:memory:/\n3:cpu:/",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": "9223372036854771712",
        "sys/fs/cgroup/memory/memory.usage_in_bytes": "2000",
        "sys/fs/cgroup/memory/memory.stat": "hierarchical_memory_limit 9000",
        "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "100000",
        "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
    },
    "an ancestor's limit": {
        "proc/self/cgroup": "0::/pod/task",
        "sys/fs/cgroup/pod/task/memory.max": "max",
        "sys/fs/cgroup/pod/task/memory.current": "10",
        "sys/fs/cgroup/pod/memory.max": "8000",
        "sys/fs/cgroup/pod/memory.current": "1000",
        "sys/fs/cgroup/pod/cpu.max": "50000 100000",
    },
    "version 1, with the host's path hidden": {
        "proc/self/cgroup": "5:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": "9000",
        "sys/fs/cgroup/memory/memory.usage_in_bytes": "2500",
        "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 500",
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "100000",
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
    },
}


def machine(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return root


@pytest.mark.parametrize("files", LIMITED.values(), ids=LIMITED)
def test_a_container_limits_memory_and_cores(files, tmp_path):
    root = machine(tmp_path, files)
    assert (free_memory(root), allowed_cpus(root)) == (7000, 1)


@pytest.mark.parametrize("kind", [resource.RLIMIT_AS, resource.RLIMIT_DATA])
def test_a_ulimit_limits_memory(kind, monkeypatch):
    limits = {kind: (1, 1)}
    monkeypatch.setattr(resource, "getrlimit", lambda asked: limits.get(asked, (-1, -1)))
    assert free_memory() == 0


def test_no_limit(tmp_path):
    unlimited = {"sys/fs/cgroup/memory.max": "max", "sys/fs/cgroup/cpu.max": "max 100000"}
    root = machine(tmp_path, LIMITED["version 2"] | unlimited)
    assert 2**20 < free_memory(root) <= psutil.virtual_memory().total
    assert allowed_cpus(root) == allowed_cpus(tmp_path / "no control groups")
