"""Proves at start, key by key, that this vLLM's scheduler does what a policy asks of it.

Each trial makes a scratch scheduler of the real one's class and flags, with no model and no KV
cache, plays a few requests through it under the plug-in, and checks each step's tokens.
"""

import copy
import dataclasses
import logging
from collections.abc import Callable, Mapping
from typing import Any

from engine_bridge.protocol.policy import SHARE_KEYS
from engine_bridge.vllm_plugin import TENANT_FIELD, wire
from engine_bridge.vllm_plugin.stock import PACING_KEYS

log = logging.getLogger("vllm.stepdeck")

_BLOCK_TOKENS, _BLOCKS, _SLOTS, _LONGEST = 16, 512, 8, 2048
_TOKEN = 0

MakeScheduler = Callable[..., Any]  # from vLLM's arguments, a scheduler with the plug-in
Plan = dict[str, int]  # a step's tokens, by request


class _Trial:
    """A scratch scheduler under one policy."""

    def __init__(self, scheduler: Any, policy: Mapping[str, object]) -> None:
        self._scheduler = scheduler
        stock = self._ask(wire.Attach(0, 0.0)).stock_policy
        if refusal := self._ask(wire.Prepare(stock.merged(policy))):
            raise RuntimeError(refusal.cause)
        self._ask(wire.Commit(1))

    def add(self, name: str, prompt_tokens: int, max_tokens: int = 1, user: str = "") -> None:
        from vllm import SamplingParams
        from vllm.v1.request import Request

        request = Request(
            request_id=name,
            prompt_token_ids=[_TOKEN] * prompt_tokens,
            sampling_params=SamplingParams(max_tokens=max_tokens, ignore_eos=True),
            pooling_params=None,
            trace_headers={TENANT_FIELD: user} if user else None,
        )
        self._scheduler.add_request(request)

    def steps(self, count: int) -> list[Plan]:
        return [self._step() for _ in range(count)]

    def _step(self) -> Plan:
        from vllm.v1.outputs import ModelRunnerOutput

        output = self._scheduler.schedule()
        plan = dict(output.num_scheduled_tokens)
        requests = [self._scheduler.requests[name] for name in plan]
        results = {
            "req_ids": list(plan),
            "req_id_to_index": {name: index for index, name in enumerate(plan)},
            "sampled_token_ids": [
                [_TOKEN] if each.num_computed_tokens >= each.num_tokens else [] for each in requests
            ],
        }
        self._scheduler.update_from_output(output, _build_dataclass(ModelRunnerOutput, results))
        if fault := self._scheduler.stepdeck.error:
            raise fault
        return plan

    def _ask(self, command: wire.RankCommand) -> Any:
        return self._scheduler.stepdeck.obey(command, None)


Start = Callable[..., _Trial]  # from policy keys


def _try_chunk(start: Start) -> str | None:
    trial = start(chunk=48)
    trial.add("decode", 8, max_tokens=100)
    trial.steps(1)
    trial.add("prompt", 100)
    return _difference(trial.steps(3), [{"decode": 1, "prompt": n} for n in (48, 48, 4)])


def _try_pacing(start: Start) -> str | None:
    """Every pacing rule acts through the step's budget, so cadence stands for them all."""
    trial = start(chunk=48, prefill_schedule_interval=2)
    trial.add("decode", 8, max_tokens=100)
    trial.steps(1)
    trial.add("prompt", 90)
    closed = {"decode": 1}
    expected = [closed, closed | {"prompt": 48}, closed, closed | {"prompt": 42}]
    return _difference(trial.steps(4), expected)


def _try_batch_slots(start: Start) -> str | None:
    trial = start(max_num_seqs=2)
    for name in ("first", "second", "third"):
        trial.add(name, 8, max_tokens=2)
    expected = [{"first": 8, "second": 8}, {"first": 1, "second": 1}, {"third": 8}]
    return _difference(trial.steps(3), expected)


def _try_order(start: Start) -> str | None:
    """A short prompt passes a waiting one, and a started one is cut short or sits the step out."""
    trial = start(short_first=3)
    for name, prompt_tokens in (("longest", 1900), ("long", 1200)):
        trial.add(name, prompt_tokens)
    plans = trial.steps(1)
    for name, prompt_tokens in (("short", 30), ("medium", 200)):
        trial.add(name, prompt_tokens)
        plans += trial.steps(1)
    return _difference(plans, [{"long": 256}, {"long": 226, "short": 30}, {"medium": 200}])


def _try_shares(start: Start) -> str | None:
    """Tenants take turns by their weights. This rests on the order, so it needs that trial too."""
    trial = start(fair_share=True, tenant_weights={"b": 4})
    for user in "ab":
        for number in "123":
            trial.add(user + number, 256, user=user)
    expected = [{name: 256} for name in ("a1", "b1", "b2", "b3", "a2", "a3")]
    return _difference(trial.steps(6), expected) or _try_order(start)


TRIALS: dict[tuple[str, ...], Callable[[Start], str | None]] = {
    ("chunk",): _try_chunk,
    ("max_num_seqs",): _try_batch_slots,
    ("short_first",): _try_order,
    SHARE_KEYS: _try_shares,
    PACING_KEYS: _try_pacing,
}


def unproven_keys(make: MakeScheduler, arguments: Mapping[str, Any]) -> dict[str, str]:
    """Each policy key that fails its trial, with the cause. `arguments` are those that vLLM gives
    its scheduler, and stay as they are."""
    from vllm import __version__ as version

    def start(**policy: object) -> _Trial:
        return _Trial(make(**_scratch_arguments(arguments)), policy)

    failed: dict[str, str] = {}
    log.disabled = True  # a scratch scheduler's fall-back is not the server's
    for keys, trial in TRIALS.items():
        try:
            problem = trial(start)
        except Exception as error:
            problem = f"it raised {error!r}"
        if problem:
            failed |= dict.fromkeys(keys, f"vLLM {version} failed the trial at start: {problem}")
    log.disabled = False
    return failed


def _difference(plans: list[Plan], expected: list[Plan]) -> str | None:
    for plan, right in zip(plans, expected, strict=True):
        if plan != right:
            got, wanted = _format_plan(plan), _format_plan(right)
            return f"a step's tokens were {got}, and should have been {wanted}"
    return None


def _format_plan(plan: Plan) -> str:
    return " + ".join(f"{tokens} ({name})" for name, tokens in plan.items()) or "none"


def _scratch_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The real arguments at the trials' sizes, without anything that reaches outside the scheduler
    or needs a model. What a flag rules out by its meaning is named in `stock.py`."""
    from vllm.v1.kv_cache_interface import KVCacheConfig

    real = arguments["vllm_config"]
    outside = [name for name in vars(real) if name.endswith(("_transfer_config", "_events_config"))]
    config = _changed(
        real,
        **dict.fromkeys(outside),
        speculative_config=None,
        model_config=_changed(real.model_config, max_model_len=_LONGEST, runner_type="generate"),
        parallel_config=_changed(
            real.parallel_config,
            pipeline_parallel_size=1,
            data_parallel_size=1,
            decode_context_parallel_size=1,
        ),
        cache_config=_changed(
            real.cache_config,
            enable_prefix_caching=False,
            block_size=_BLOCK_TOKENS,
            num_gpu_blocks=_BLOCKS,
        ),
        scheduler_config=_changed(
            real.scheduler_config,
            max_num_seqs=_SLOTS,
            max_num_active_seqs=None,
            max_num_scheduled_tokens=256,
            max_num_batched_tokens=max(256, real.scheduler_config.max_num_batched_tokens),
            enable_chunked_prefill=True,
            enable_prefill_hold=False,
            prefill_schedule_interval=1,
            long_prefill_token_threshold=0,
            long_prefill_token_threshold_adaptive=False,
        ),
    )
    if hasattr(real, "aux_output_config"):
        config.aux_output_config = type(real.aux_output_config)()
    no_cache = {"num_blocks": _BLOCKS, "kv_cache_tensors": [], "kv_cache_groups": []}
    return {
        **arguments,
        "vllm_config": config,
        "kv_cache_config": _build_dataclass(KVCacheConfig, no_cache),
        "block_size": _BLOCK_TOKENS,
        "hash_block_size": _BLOCK_TOKENS,
    }


def _changed(config: Any, **values: object) -> Any:
    """A copy with these values, made without vLLM's checks, which would load the model again."""
    changed = copy.copy(config)
    vars(changed).update(values)
    return changed


def _build_dataclass(kind: Any, values: Mapping[str, object]) -> Any:
    """One of vLLM's dataclasses, from those of `values` that this release's has fields for."""
    names = {field.name for field in dataclasses.fields(kind)}
    return kind(**{name: value for name, value in values.items() if name in names})
