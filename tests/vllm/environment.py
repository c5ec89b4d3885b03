"""The variables under which vLLM runs on the stand-in worker, and stays on this machine."""

import os
from pathlib import Path

ROOT = Path(__file__).parents[2]
VLLM_ENV = Path(os.environ.get("VLLM_VENV", ROOT / ".venv-vllm")).absolute()
STAND_IN = Path(__file__).with_name("stand_in")

VARIABLES = {
    "PYTHONPATH": str(STAND_IN),
    "PYTHONDONTWRITEBYTECODE": "",  # or every start compiles for half a minute
    # By default vLLM reports its use to its makers, and finds its address by an outside route.
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_WORKER_MULTIPROC_METHOD": "fork",  # or each process imports vLLM again
}
