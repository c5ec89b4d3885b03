"""Adapts a recipe to its engine: picks the CPU or GPU cells, and scales them to its limits."""

from typing import Any

from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.gpus import is_gpu
from engine_bridge.protocol.policy import Policy
from recipes.load.schema import Cell, ClosedCell, InjectCell, Recipe
from recipes.load.schema.cells import EngineKind, SyntheticCell
from recipes.load.workloads.load import synthetic_load
from recipes.runner.progress import ProgressReporter
from recipes.runner.testbed import ServerInfo, Testbed
from recipes.runner.trials import PlannedTrial

# Between a 135M model on a few cores and a 32B model on an A100.
_GPU_PROMPT_TOKENS_PER_S = 3000
_MEASURED_TOKENS = 1024  # enough that the floor of a prompt step, or a network, does not decide
_UNSTATED_CONTEXT = 4096
_POOL_SHARE = 0.9  # whole pages and recurrent states take the rest
_LENGTHS = (
    *("prompt_tokens", "output_tokens", "max_tokens", "shared_prefix_tokens"),
    *("background_prompt_tokens", "background_output_tokens", "system_tokens"),
)


def adapted(
    recipe: Recipe, testbed: Testbed, progress: ProgressReporter
) -> tuple[Recipe, list[str]]:
    """The recipe adapted to the testbed's engine, and notes on what was changed and why."""
    engine, notes, cells = testbed.identity, [], recipe.cells
    if any(cell.only_on for cell in cells):
        kind, reason = _stated_kind(engine) or _measured_kind(testbed, progress)
        if not (cells := [cell for cell in cells if cell.only_on in (None, kind)]):
            raise BadInput(f"no cell of {recipe.name} is for a {kind.upper()}, and {reason}")
        progress.announce(f"Taking the load for a {kind.upper()}")
        notes.append(f"the load is the one for a {kind.upper()}, as {reason}")
    policy = recipe.policy
    if recipe.fit_to_engine:
        policy = _allowed(policy, engine)
        fitted = [_fitted(cell, recipe, engine) for cell in cells]
        notes += _changes(cells, fitted)
        # Cells that differed only beyond a ceiling are now the same load.
        distinct = {cell.model_dump_json(exclude={"name"}): cell for cell in reversed(fitted)}
        cells = [cell for cell in fitted if cell in distinct.values()]
    cells = [cell.model_copy(update={"only_on": None}) for cell in cells]
    own = {"policy": policy, "fit_to_engine": False}
    return recipe.with_cells(cells).model_copy(update=own), notes


def _stated_kind(engine: ServerInfo) -> tuple[EngineKind, str] | None:
    device = engine.device or ""
    if device == "cpu" and engine.traits.get("engine") != "vllm":  # its CPUs may be as fast
        return "cpu", "the engine runs on one"
    on_gpu = device.startswith("cuda") or is_gpu(device.partition(" ")[0])
    if on_gpu and engine.versions.get("kernels") != "reference":
        return "gpu", f"the engine runs on {device}"
    return None


def _measured_kind(testbed: Testbed, progress: ProgressReporter) -> tuple[EngineKind, str]:
    """Whether the engine counts as a CPU or a GPU, by its prefill speed, and the reason. This is
    for a cost model, another kind of server, or a device whose name does not tell."""

    def announce(_: float = 0) -> None:
        progress.announce("Measuring the engine's speed")

    engine = testbed.identity
    tokens = min(_MEASURED_TOKENS, max(1, _context(engine) // 2))
    load = synthetic_load(
        ClosedCell(name="speed", prompt_tokens=tokens, output_tokens=1, count=2), 0
    )
    policy = Policy.parse(engine.policy or {}).merged(_allowed({"chunk": tokens}, engine))
    announce()
    testbed.warm_up(load, announce)
    _, observed = PlannedTrial(load.cell, "", 0).run(testbed, load, policy, announce)
    times = [call.chunk_times[0] - call.send_at for call in observed.calls if call.chunk_times]
    if not times:
        return "cpu", "the engine's speed could not be measured"
    speed = tokens / min(times)
    reason = f"the engine took a lone prompt at {speed:,.0f} tokens a second"
    return "gpu" if speed >= _GPU_PROMPT_TOKENS_PER_S else "cpu", reason


def _context(engine: ServerInfo) -> int:
    return engine.max_model_len or _UNSTATED_CONTEXT


def _allowed(change: dict[str, Any], engine: ServerInfo) -> dict[str, Any]:
    """The change within the engine's ceilings, and without the keys that it cannot switch."""
    if (room := engine.room) is None:
        return change
    most = {"chunk": room.max_chunk, "max_num_seqs": room.max_seats}
    return {
        key: min(value, most[key]) if key in most else value
        for key, value in change.items()
        if key not in room.fixed_keys
    }


def _fitted(cell: Cell, recipe: Recipe, engine: ServerInfo) -> Cell:
    cell, room = cell.model_copy(update={"policy": _allowed(cell.policy, engine)}), engine.room
    if not isinstance(cell, SyntheticCell):
        return cell
    if isinstance(cell, InjectCell) and room:  # the injected prompt needs a batch slot too
        found = Policy.parse(engine.policy or {})
        slots = [recipe.policy_for(found, cell, arm).max_num_seqs for arm in recipe.arms]
        streams = min(cell.background, min(room.max_seats, *slots) - 1)
        cell = cell.model_copy(update={"background": max(1, streams)})
    values, scale = dict(cell), _length_scale(cell, engine)
    values |= {key: _scaled(values[key], scale) for key in _LENGTHS if values.get(key)}
    if room and cell.only_on == "gpu":  # which is sized for one card
        keys = ["background"] if isinstance(cell, InjectCell) else ["count", "concurrency", "qps"]
        values |= {key: values[key] * room.replicas for key in keys if values.get(key)}
    return cell.model_copy(update=values)


def _length_scale(cell: SyntheticCell, engine: ServerInfo) -> float:
    """The factor, at most 1, by which lengths must shrink so that each request fits the context and
    all concurrent requests fit the KV cache."""
    output = max(_most(cell.output_tokens), cell.max_tokens or 0)
    longest = at_once = cell.system_tokens + cell.turns * (_most(cell.prompt_tokens) + output)
    if isinstance(cell, InjectCell):
        stream = _most(cell.background_prompt_tokens) + _most(cell.background_output_tokens)
        longest, at_once = max(longest, stream), at_once + cell.background * stream
    in_pool = _POOL_SHARE * engine.room.pool_tokens / at_once if engine.room else 1
    # One token is held back, as no output is scaled to less.
    return min(1, (_context(engine) - 1) / longest, in_pool)


def _most(length: int | dict[str, int]) -> int:
    return length if isinstance(length, int) else max(length.values())


def _scaled(length: Any, scale: float) -> Any:
    if isinstance(length, dict):
        return {level: _scaled(each, scale) for level, each in length.items()}
    return max(1, int(length * scale))


def _changes(cells: list[Cell], fitted: list[Cell]) -> list[str]:
    """A note for each family of cells that was changed, with its first member's new values."""
    notes: dict[str, str] = {}
    for was, cell in zip(cells, fitted, strict=True):
        before, after = dict(was) | was.policy, dict(cell) | cell.policy
        changed = [
            f"{key} up to {_most(value):,}" if isinstance(value, dict) else f"{key} {value:,}"
            for key, value in after.items()
            if key != "policy" and value != before[key]
        ]
        if changed:
            note = f"to suit the engine, {cell.name} has {', '.join(changed)}"
            notes.setdefault(cell.name.partition("/")[0], note)
    return list(notes.values())
