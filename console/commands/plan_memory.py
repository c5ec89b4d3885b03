"""`stepdeck plan-memory`."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import Field

from console.commands.common.flags import JsonFlag, with_flags
from console.commands.common.output import err, note, out, print_json, print_table
from console.commands.common.progress import working
from console.session.settings import flag_name, load_settings
from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.gpus import GPUS, is_gpu
from engine_bridge.protocol.options import EngineOptions, precision_text
from engine_bridge.protocol.policy import Policy, spell
from engine_bridge.protocol.validation import Integer, Size, Strict
from engine_bridge.simulator.gpu_memory import GpuMemory, gpu_memory
from engine_bridge.sizing.defaults import GPU_DEFAULTS
from engine_bridge.sizing.geometry import GroupingCost, load_geometry
from engine_bridge.sizing.needs import GroupingPlan, MemoryNeeds, memory_needs
from engine_bridge.support.display import byte_size, percent, printable
from recipes.reports.document import Column, Table
from recipes.reports.render.table import FittedTable

_FLAGS = (
    *("model", "device", "dtype", "quantize", "kernels", "max_model_len", "replicas"),
    *("kv_cache_memory_bytes", "kv_tokens", "max_chunk", "max_seats", "draft_tokens"),
    *("chunk", "max_num_seqs", "overlap", "request_tokens", "memory"),
    *("simulate", "tensor_parallel_size", "kv_cache_dtype"),
)


class PlanOptions(Strict):
    request_tokens: Integer | None = Field(None, ge=1)
    """Count requests of this length, prompt and output together. By default, the longest."""
    memory: Size | None = Field(None, gt=0)
    """Plan for this much free memory, such as 80GiB. With --device, for another machine."""


@with_flags(PlanOptions, EngineOptions, Policy, only=_FLAGS)
def command(
    flags: dict[str, Any],
    geometry: Annotated[
        Path | None,
        typer.Option(
            help="A KV layout (layers and page sizes) in place of a model: a JSON file, "
            "glm-5.3-fp8 or glm-5.3-nvfp4."
        ),
    ] = None,
    json: JsonFlag = False,
) -> None:
    """The memory for a model's weights and KV cache, and how many requests fit.

    Reads the model's config.json and no weights. With --simulate GPU, it estimates vLLM there.
    """
    if geometry:
        if flags:
            raise BadInput(f"{flag_name(min(flags))} does not apply with --geometry")
        given = load_geometry(geometry)
        print_json(costs := given.costs())
        if not json:
            _print_summary(costs, dict(given.published.items()))
        return
    asked = PlanOptions.parse({key: flags.pop(key, None) for key in PlanOptions.model_fields})
    settings = load_settings(**flags)
    if gpu := flags.get("simulate"):
        if not is_gpu(gpu):
            raise BadInput(f"--simulate must name a GPU here: {', '.join(GPUS)}")
        if asked.memory or "replicas" in flags:
            flag = "--memory" if asked.memory else "--replicas"
            raise BadInput(f"{flag} does not apply with --simulate, which plans one replica's GPUs")
        estimate = gpu_memory(gpu.lower(), settings.engine, settings.policy, asked.request_tokens)
        if json:
            print_json(estimate)
        else:
            _show_estimate(estimate)
        return
    if settings.engine.simulate and "model" not in settings.engine.model_fields_set:
        raise BadInput("the settings name a simulator, which has no memory to plan; give --model")
    with working("Reading the model's config"):
        capacity = memory_needs(
            settings.engine, settings.policy, asked.request_tokens, asked.memory
        )
    if json:
        print_json(capacity)
    else:
        _show(capacity)


def _print_summary(costs: dict[str, GroupingCost], published: dict[str, GroupingCost]) -> None:
    """Print the costs on stderr, since a geometry's JSON goes to stdout even without --json."""

    def cost(of: GroupingCost | None) -> str:
        return f"{of.cost_bytes:,} bytes, groups {of.groups}" if of else "-"

    if published:
        columns = [Column("", numeric=False), Column("ours"), Column("published")]
        err.print(
            FittedTable(
                Table(columns, [[n, cost(costs[n]), cost(published.get(n))] for n in costs])
            )
        )
    saved = 1 - costs["weighted"].cost_bytes / costs["uniform"].cost_bytes
    note(f"weighted saves {saved:.2%} of uniform's cost", "muted")


def _show(capacity: MemoryNeeds) -> None:
    precision = precision_text(capacity.dtype, capacity.quantize)
    out.print(
        f"{printable(capacity.model)} ({capacity.family})\n{precision} on {capacity.device}, "
        f"{capacity.kernels} kernels, {byte_size(capacity.free_bytes)} free\n"
    )
    kinds = dict.fromkeys(group.kind for group in capacity.uniform.cache_groups)
    lines: dict[str, Callable[[GroupingPlan], str]] = {
        "weights": lambda plan: byte_size(plan.weights_bytes),
        "workspace": lambda plan: byte_size(plan.workspace_bytes),
        "KV pool": lambda plan: byte_size(plan.pool_bytes),
        "total": lambda plan: byte_size(plan.total_bytes),
        "largest chunk": lambda plan: f"{plan.max_chunk:,} tokens",
        "most slots": lambda plan: f"{plan.max_seats:,}",
        **{f"starting {key}": partial(_starting, key) for key in GPU_DEFAULTS},
        "context": lambda plan: f"{plan.max_model_len:,} tokens",
        "blocks": lambda plan: f"{plan.blocks:,} of {byte_size(plan.block_bytes)}",
        "page": lambda plan: f"{plan.block_tokens:,} tokens",
        **{f"{kind} groups × layers": partial(_groups, kind) for kind in kinds},
        f"a {capacity.request_tokens:,}-token request": lambda plan: byte_size(plan.cost_bytes),
        "waste in it": lambda plan: percent(plan.waste_bytes / plan.cost_bytes),
        "requests at once": lambda plan: f"{plan.requests:,}",
    }
    rows = [(name, cell(capacity.uniform), cell(capacity.weighted)) for name, cell in lines.items()]
    print_table(("", "uniform", "weighted"), rows, right=("uniform", "weighted"))
    for notice in capacity.weighted.notices:
        note(notice, "pressure")


def _show_estimate(found: GpuMemory) -> None:
    out.print(f"{printable(found.model)}\nvLLM on {found.gpu}: estimated, not measured\n")
    columns = (
        *("tensor parallel", "weights a GPU", "KV pool a GPU", "context"),
        f"{found.request_tokens:,}-token requests",
    )
    rows = [
        (
            *(str(size.tensor_parallel_size), byte_size(size.weights_bytes)),
            *(byte_size(size.pool_bytes), f"{size.max_model_len:,}", f"{size.requests:,}"),
        )
        for size in found.sizes
    ]
    print_table(columns, rows, right=columns)


def _starting(key: str, plan: GroupingPlan) -> str:
    return spell(plan.policy[key])


def _groups(kind: str, plan: GroupingPlan) -> str:
    alike = Counter(group.layers for group in plan.cache_groups if group.kind == kind)
    return ", ".join(f"{count} × {layers}" for layers, count in alike.items())
