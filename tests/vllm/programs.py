"""Runs one of the tests' programs in vLLM's Python, which has no pytest."""

import json
import os
import subprocess

from tests.vllm.environment import ROOT, STAND_IN, VARIABLES, VLLM_ENV


def run_in_vllm(module):
    """The JSON on the last line that the module prints."""
    done = subprocess.run(
        [VLLM_ENV / "bin" / "python", "-P", "-m", module],
        env=os.environ | VARIABLES | {"PYTHONPATH": f"{ROOT}{os.pathsep}{STAND_IN}"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout.strip().rpartition("\n")[2])
