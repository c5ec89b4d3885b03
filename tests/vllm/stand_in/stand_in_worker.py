"""A vLLM worker that computes nothing, and takes as long as the simulator says a GPU would."""

import os
import time

import torch
from stand_in_costs import stand_in_cost
from vllm import distributed
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, MambaManager
from vllm.v1.kv_cache_interface import AttentionSpec, MambaSpec
from vllm.v1.outputs import AsyncModelRunnerOutput, DraftTokenIds, ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from engine_bridge.step.pipeline import StepPipeline
from engine_bridge.step.work import StepWork

COST = stand_in_cost()
POOL_TOKENS = int(os.environ.get("STAND_IN_POOL_TOKENS", 2**18))
HEAD_SIZE = 64
TOKEN = 1000  # every one that it generates or drafts
SLOW_TOKEN = 1001  # a prompt that begins with it adds a second to its first step


class Model:
    """Which tokens each request of a step yields, and the step's work."""

    def __init__(self):
        self._prompt_tokens, self._computed = {}, {}

    def run(self, plan):
        for name in plan.finished_req_ids:
            self._prompt_tokens.pop(name, None)
            self._computed.pop(name, None)
        for new in plan.scheduled_new_reqs:
            self._prompt_tokens[new.req_id] = len(new.prefill_token_ids or new.prompt_token_ids)
            self._computed[new.req_id] = new.num_computed_tokens
        yielded, work = {}, StepWork(0, 0)
        for name, count in plan.num_scheduled_tokens.items():
            start, length = self._computed[name], self._prompt_tokens[name]
            if start < length:
                yielded[name] = [TOKEN] * (start + count >= length)
                self._computed[name] += count
                work = work.with_prompt(start, count)
            else:
                accepted = len(plan.scheduled_spec_decode_tokens.get(name, ())) // 2
                yielded[name] = [TOKEN] * (1 + accepted)
                self._computed[name] += 1 + accepted
                work.decodes += 1
                work.decode_context += start
                work.draft_tokens += count - 1
        output = ModelRunnerOutput(req_ids=list(yielded), sampled_token_ids=list(yielded.values()))
        return output, work


def sleep_until(moment):
    time.sleep(max(0.0, moment - time.monotonic()))


class Pending(AsyncModelRunnerOutput):
    def __init__(self, output, ready_at):
        self.output, self.ready_at = output, ready_at

    def get_output(self):
        sleep_until(self.ready_at)
        return self.output

    def get_kv_connector_output(self):
        return None


class StandInWorker(WorkerBase):
    def init_device(self):
        self._model, self._pending = Model(), Pending(None, 0.0)
        self._pipeline = StepPipeline(COST.curve())
        ranks = self.parallel_config
        if ranks.world_size > 1:
            distributed.init_distributed_environment(
                ranks.world_size, self.rank, self.distributed_init_method, self.local_rank, "gloo"
            )
            distributed.ensure_model_parallel_initialized(
                ranks.tensor_parallel_size, ranks.pipeline_parallel_size
            )

    def execute_model(self, plan):
        """As on a GPU, this returns only once the step is launched. Under async scheduling that
        holds up the result of the step before."""
        output, work = self._model.run(plan)
        if not plan.num_scheduled_tokens:
            return output
        slow = any(new.prompt_token_ids[0] == SLOW_TOKEN for new in plan.scheduled_new_reqs)
        factor = 1 + 1000 / self._pipeline.curve.step_ms(work) if slow else 1
        ready_at, _ = self._pipeline.launch(work, time.monotonic(), factor)
        self._pending = Pending(output, ready_at)
        sleep_until(self._pipeline.launched_at)
        return None

    def sample_tokens(self, grammar):
        return (
            self._pending if self.scheduler_config.async_scheduling else self._pending.get_output()
        )

    def take_draft_token_ids(self):
        output, count = self._pending.output, self.speculative_config.num_speculative_tokens
        pairs = zip(output.req_ids, output.sampled_token_ids, strict=True)
        names = [name for name, tokens in pairs if tokens]
        return DraftTokenIds(names, [[TOKEN] * count for _ in names])

    def get_kv_cache_layer_configs(self):
        stage = self.rank // self.parallel_config.tensor_parallel_size
        layers = {f"layers.{stage}.attn": layer_config(self.cache_config.block_size)}
        if COST.chunk_block_tokens:  # vLLM itself then ends chunks where blocks end
            layers[f"layers.{stage + 1}.mixer"] = recurrent_layer_config(self.cache_config)
        return layers

    def get_supported_kv_cache_layouts(self):
        return ["LBHNC"]

    def determine_available_memory(self):
        return POOL_TOKENS * 2 * HEAD_SIZE * torch.bfloat16.itemsize

    def get_supported_tasks(self):
        return ("generate",)

    def compile_or_warm_up_model(self):
        return CompilationTimes(0.0, 0.0)

    def _nothing(self, *arguments, **options):
        pass

    load_model = initialize_from_config = update_max_model_len = _nothing
    reset_encoder_cache = execute_dummy_batch = _nothing


def layer_config(block_tokens):
    spec = AttentionSpec(
        block_size=block_tokens, num_kv_heads=1, head_size=HEAD_SIZE, dtype=torch.bfloat16
    )
    return FullAttentionManager.layer_config(spec)


def recurrent_layer_config(cache):
    """Its state is as large as a block of attention, as vLLM arranges for a hybrid model."""
    state = (cache.block_size, 2 * HEAD_SIZE)
    spec = MambaSpec(block_size=cache.block_size, shapes=(state,), dtypes=(torch.bfloat16,))
    return MambaManager.layer_config(spec, enable_prefix_caching=cache.enable_prefix_caching)
