"""What surrounds the arithmetic: building, loading, memory, threads."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from engine_bridge.native.runtime.cpu import library
from engine_bridge.native.runtime.cpu.backend import CpuBackend
from engine_bridge.native.runtime.cpu.buffers import GrowingBuffer
from engine_bridge.step.plan import Plan, Span
from tests.engine_bridge.native.runtime.driver import Driver, random_tokens
from tests.engine_bridge.native.runtime.tiny import TINY, make_backend

ROOT = Path(__file__).parents[5]
PORTABLE = library.path_of("portable")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="asks Linux about the process")


def why_unsupported(dtype=torch.bfloat16):
    return CpuBackend.why_unsupported(TINY["llama"], torch.device("cpu"), dtype)


def run_prompt(backend, length):
    driver = Driver(backend)
    request = driver.request(0, random_tokens(length), length)
    driver.step(Plan([Span(request, 0, length, True)]))


@pytest.fixture
def backend():
    return make_backend(TINY["llama"], CpuBackend, torch.bfloat16, max_chunk=600)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty folder in place of the installed libraries'."""
    monkeypatch.setattr(library, "FOLDER", tmp_path)
    library.load.cache_clear()
    yield tmp_path
    library.load.cache_clear()


def test_the_kernels_are_built_here_and_take_only_bfloat16():
    assert why_unsupported() is None
    assert "bfloat16" in why_unsupported(torch.float16)


def test_with_no_compiler_the_build_succeeds_and_the_engine_names_the_remedy(folder):
    build = [sys.executable, "setup.py", "build_ext", "-b", folder, "-t", folder]
    subprocess.run(build, cwd=ROOT, env=os.environ | {"CC": "no-such-compiler"}, check=True)
    assert not list(folder.rglob("*.so"))
    assert "install a C compiler" in why_unsupported()


def test_the_variants_that_an_old_compiler_built_are_enough(folder):
    shutil.copy(PORTABLE, folder)
    assert library.runnable_variants() == ["portable"]


def test_a_library_built_from_other_sources_is_refused(folder, monkeypatch):
    shutil.copy(PORTABLE, folder)
    monkeypatch.setattr(library, "source_checksum", lambda: 0)
    assert "built from other sources" in why_unsupported()


def test_a_damaged_library_is_refused(folder):
    (folder / PORTABLE.name).write_text("not a library")
    assert "do not load" in why_unsupported()


@pytest.mark.parametrize("token", [-1, 256])
def test_a_token_outside_the_vocabulary_never_reaches_the_library(backend, token):
    with pytest.raises(IndexError, match="0 to 255"):
        Driver(backend).logits([[3, token, 5]], chunk=8, decodes=0)


def test_tiers_double_up_to_the_ceiling_and_never_shrink():
    tiers = GrowingBuffer(lambda rows: 10 * rows, ceiling=100)
    sizes = [len(tiers.at_least(rows)) for rows in (1, 3, 2, 40, 5, 65, 100)]
    assert sizes == [10, 40, 40, 640, 640, 1000, 1000]


def test_a_step_no_larger_than_an_earlier_one_reuses_its_memory(backend):
    run_prompt(backend, 300)
    workspace, logits = backend.workspace.at_least(1), backend.logits.at_least(1)
    for length in (1, 512, 17):
        run_prompt(backend, length)
    assert backend.workspace.at_least(1) is workspace
    assert backend.logits.at_least(1) is logits


@on_linux
def test_steps_use_torchs_threads_and_leave_the_caller_unpinned(backend):
    cores = os.sched_getaffinity(0)
    torch.ones(1 << 20).sum()  # starts torch's team
    threads = set(Path("/proc/self/task").iterdir())
    run_prompt(backend, 50)
    assert set(Path("/proc/self/task").iterdir()) <= threads
    assert os.sched_getaffinity(0) == cores
    assert b"libgomp" not in PORTABLE.read_bytes()
