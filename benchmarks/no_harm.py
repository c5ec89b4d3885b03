"""What pacing costs two prompts of 16,000 tokens beside 8 decodes, on each H100 cost model.

    python -m benchmarks.no_harm             in virtual time
    python -m benchmarks.no_harm --vllm      vLLM on the stand-in worker; needs `make test-vllm`

Goals: TTFT with no pacing and with `chunk` 256 is within 25% of the H100's. No `step_ms` slows the
prompts more than about 5 times. `paced` keeps its stretch within 10 points, and on the dense
costs cuts the longest token gap by three quarters.
"""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

RECIPE = Path(__file__).with_name("recipes") / "no-harm.toml"
# The prompts' TTFT in vLLM on an H100, with no pacing and with `chunk` 256.
MEASURED_MS = {"h100-dense": (502, 753), "h100-experts": (430, 3655), "h100-hybrid": (466, 5079)}
VLLM_DEFAULTS = "--chunk 8192 --max-num-seqs 128 --admission estimate --overlap"
MOST_ERROR, MOST_SLOWDOWN, MOST_STRETCH, MOST_GAP_LEFT = 0.25, 5.5, 1.35, 0.25


@contextmanager
def testbed_flags(cost: str, on_vllm: bool) -> Iterator[list[str]]:
    if not on_vllm:
        yield ["--simulate", cost, *VLLM_DEFAULTS.split()]
        return
    from tests.vllm.conftest import running_vllm
    from tests.vllm.environment import VARIABLES

    os.environ.update(VARIABLES)
    sizes = {"max_chunk": 8192, "max_seats": 128, "max_model_len": 32_768}
    with running_vllm("--disable-uvicorn-access-log", cost=cost, **sizes) as engine:
        yield ["--url", engine.url]


def metrics_by_arm(cost: str, on_vllm: bool) -> dict[str, dict[str, Any]]:
    with TemporaryDirectory() as folder, testbed_flags(cost, on_vllm) as flags:
        command = ["stepdeck", "run", str(RECIPE), "--json", "--db", f"{folder}/history.db", *flags]
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    return {trial["arm"]: trial["metrics"] for trial in json.loads(done.stdout)["trials"]}


def goals_met(cost: str, arms: dict[str, dict[str, Any]]) -> bool:
    stock, met = arms["stock"], True
    measured = dict(zip(("stock", "chunk-256"), MEASURED_MS[cost], strict=True))
    for arm, metrics in arms.items():
        ttft_ms, gap_ms = metrics["injected_ttft_p50_ms"], metrics["itl_max_ms"]
        slowdown, remark = ttft_ms / stock["injected_ttft_p50_ms"], ""
        if arm in measured:
            error = ttft_ms / measured[arm] - 1
            good, remark = abs(error) <= MOST_ERROR, f"{error:+.0%} from the H100's"
        elif arm == "paced":
            cut = cost != "h100-dense" or gap_ms <= MOST_GAP_LEFT * stock["itl_max_ms"]
            good = slowdown <= MOST_STRETCH and cut
        else:
            good = slowdown <= MOST_SLOWDOWN
        figures = f"{ttft_ms:8.0f}{slowdown:7.2f}{gap_ms:8.0f}"
        print(f"{cost:<14}{arm:<11}{figures}  {'met' if good else 'MISSED':<8}{remark}", flush=True)
        met = met and good
    return met


def main() -> int:
    on_vllm = "--vllm" in sys.argv[1:]
    print(f"{'':25}{'TTFT ms':>8}{'times':>7}{'gap ms':>8}")
    met = [goals_met(cost, metrics_by_arm(cost, on_vllm)) for cost in MEASURED_MS]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
