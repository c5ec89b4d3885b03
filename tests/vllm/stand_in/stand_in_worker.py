"""A vLLM worker that computes nothing, and takes as long as a device with these costs would."""

import os
import time

import torch
from vllm import distributed
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.outputs import AsyncModelRunnerOutput, DraftTokenIds, ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

STEP_MS, DECODE_MS, PROMPT_TOKEN_MS = map(
    float, os.environ.get("STAND_IN_MS", "10,0.2,0.1").split(",")
)
POOL_TOKENS = int(os.environ.get("STAND_IN_POOL_TOKENS", 2**18))
HEAD_SIZE = 64
TOKEN = 1000  # every one that it generates or drafts
SLOW_TOKEN = 1001  # a prompt that begins with it adds a second to its first step


class Model:
    """Which tokens each request of a step yields, and what the step costs."""

    def __init__(self):
        self._prompt_left = {}

    def run(self, plan):
        for name in plan.finished_req_ids:
            self._prompt_left.pop(name, None)
        for new in plan.scheduled_new_reqs:
            length = len(new.prefill_token_ids or new.prompt_token_ids)
            self._prompt_left[new.req_id] = length - new.num_computed_tokens
        yielded, cost_ms = {}, STEP_MS * bool(plan.num_scheduled_tokens)
        cost_ms += 1000 * sum(
            new.prompt_token_ids[0] == SLOW_TOKEN for new in plan.scheduled_new_reqs
        )
        for name, count in plan.num_scheduled_tokens.items():
            if self._prompt_left[name] > 0:
                self._prompt_left[name] -= count
                yielded[name] = [TOKEN] * (self._prompt_left[name] <= 0)
                cost_ms += PROMPT_TOKEN_MS * count
            else:
                accepted = len(plan.scheduled_spec_decode_tokens.get(name, ())) // 2
                yielded[name] = [TOKEN] * (1 + accepted)
                cost_ms += DECODE_MS + PROMPT_TOKEN_MS * (count - 1)
        output = ModelRunnerOutput(req_ids=list(yielded), sampled_token_ids=list(yielded.values()))
        return output, cost_ms


class Pending(AsyncModelRunnerOutput):
    def __init__(self, output, ready_at):
        self.output, self.ready_at = output, ready_at

    def get_output(self):
        time.sleep(max(0.0, self.ready_at - time.monotonic()))
        return self.output

    def get_kv_connector_output(self):
        return None


class StandInWorker(WorkerBase):
    def init_device(self):
        self._model, self._pending = Model(), Pending(None, 0.0)
        ranks = self.parallel_config
        if ranks.world_size > 1:
            distributed.init_distributed_environment(
                ranks.world_size, self.rank, self.distributed_init_method, self.local_rank, "gloo"
            )
            distributed.ensure_model_parallel_initialized(
                ranks.tensor_parallel_size, ranks.pipeline_parallel_size
            )

    def execute_model(self, plan):
        output, cost_ms = self._model.run(plan)
        if not plan.num_scheduled_tokens:
            return output
        starts_at = max(self._pending.ready_at, time.monotonic())
        self._pending = Pending(output, starts_at + cost_ms / 1000)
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
        return {f"layers.{stage}.attn": layer_config(self.cache_config.block_size)}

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
