#!/usr/bin/env bash
# Puts the makers' vLLM wheel into the environment $1, without its CUDA packages.
# The stand-in worker follows one release's interface, so the version is pinned.
set -euo pipefail
VERSION=0.36.0
root=$(cd "$(dirname "$0")/../.." && pwd)
python=$1/bin/python

"${PYTHON:-python3}" -m venv "$1"
"$python" -m pip install --quiet --disable-pip-version-check --no-compile --no-deps \
    -c "$root/constraints.txt" torch uv
uv=("$python" -m uv --quiet pip)
"${uv[@]}" install --python "$python" --no-deps "vllm==$VERSION"

# The wheel lists what every platform needs first, and from torch on what CUDA needs.
"$python" - >"$1/requirements.txt" <<'PYTHON'
from importlib.metadata import requires
from itertools import takewhile

print(*takewhile(lambda line: not line.startswith("torch=="), requires("vllm")), sep="\n")
PYTHON
"${uv[@]}" install --python "$python" -c "$root/constraints.txt" -r "$1/requirements.txt"
"${uv[@]}" uninstall --python "$python" triton  # vLLM would take it for a sign of a GPU
