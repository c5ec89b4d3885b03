"""Engine flags: what is fixed when an engine starts."""

import json
import shlex
from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from engine_bridge.protocol.gpus import GPUS, is_gpu
from engine_bridge.protocol.validation import MAX_BATCH_SLOTS, Integer, Size, Strict

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_PORT = 8470
MOST_DRAFT_TOKENS = 32
MOST_PARALLEL_CARDS = 8  # of one machine

Grouping = Literal["uniform", "weighted"]
Quantization = Literal["int8", "int4", "fp8"]
Target = Literal["vllm", "stepdeck"]

_REAL_MODEL_ONLY = (
    "model",
    "device",
    "dtype",
    "quantize",
    "kernels",
    "threads",
    "kv_cache_memory_bytes",
    "cache_groups",
    "tensor_parallel_size",
    "kv_cache_dtype",
)
# Those of them that `--simulate GPU` reads.
GPU_ESTIMATE_OPTIONS = (
    *("model", "kv_cache_memory_bytes", "cache_groups"),
    *("quantize", "tensor_parallel_size", "kv_cache_dtype"),
)
# vLLM has flags of its own for these, or nothing like them.
_OUR_ENGINE_ONLY = (
    *("device", "kernels", "quantize", "threads", "kv_tokens", "cache_groups"),
    *("lockstep", "share_timings", "scheduler_cls", "draft_tokens"),
    *("tensor_parallel_size", "kv_cache_dtype"),
)
_MUTUALLY_EXCLUSIVE = (
    (("vllm",), _OUR_ENGINE_ONLY),
    (("kv_tokens",), ("kv_cache_memory_bytes",)),
)


def precision_text(dtype: str, quantize: str | None) -> str:
    return f"{dtype} with {quantize} weights" if quantize else dtype


def _not_simulated(simulate: object) -> tuple[str, ...]:
    read = GPU_ESTIMATE_OPTIONS if is_gpu(simulate) else ()
    return tuple(name for name in (*_REAL_MODEL_ONLY, "vllm", "vllm_args") if name not in read)


class EngineOptions(Strict):
    """Dump with `exclude_unset=True`: an option that does not apply is refused once it is named."""

    model: str = DEFAULT_MODEL
    """A Hugging Face model name, or a folder of safetensors."""
    served_model_name: str | None = Field(None, min_length=1)
    """The model's name in requests, replies and metrics."""
    device: str = "auto"
    """auto, cpu, cuda or cuda:N. auto takes CUDA where there is one."""
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    """Of the weights and KV cache. auto is bfloat16 wherever the tuned kernels run."""
    quantize: Quantization | None = None
    """Smaller, faster, less exact weights: int8 or int4 on a CPU; fp8 or int4 in a GPU estimate."""
    kernels: Literal["auto", "reference"] = "auto"
    """reference forces the plain torch path."""
    threads: Integer | None = Field(None, ge=1)
    """CPU threads for each replica."""
    simulate: str | None = None
    """Run a cost model (a JSON file or a bundled name), or estimate --model on a GPU like h100."""
    target: Target | None = None
    """The engine that is estimated or sized: vllm or stepdeck."""
    tensor_parallel_size: Integer | None = Field(None, ge=1, le=MOST_PARALLEL_CARDS)
    """In a GPU estimate, the cards that share one replica."""
    kv_cache_dtype: Literal["auto", "fp8"] = "auto"
    """In a GPU estimate, fp8 halves the KV cache."""
    max_model_len: Integer | None = Field(None, ge=2)
    """Longest prompt plus output."""
    kv_cache_memory_bytes: Size | None = Field(None, gt=0)
    """Size of the KV pool, such as 2GiB."""
    kv_tokens: Integer | None = Field(None, ge=1)
    """Size of the KV pool in tokens."""
    cache_groups: Grouping = "weighted"
    """How a hybrid model's layers share the pool's blocks."""
    max_chunk: Integer | None = Field(None, ge=1)
    """The largest `chunk` that a later policy switch may ask for."""
    max_seats: Integer | None = Field(None, ge=1, le=MAX_BATCH_SLOTS)
    """The largest `max_num_seqs` that a later policy switch may ask for."""
    draft_tokens: Integer = Field(0, ge=0, le=MOST_DRAFT_TOKENS)
    """Speculative decoding by ngram lookup: the most draft tokens a step. Output is the same."""
    replicas: Integer = Field(1, ge=1, le=4096)
    """Data-parallel copies of the model."""
    lockstep: bool = False
    """Make all replicas step together, as data-parallel ranks that share experts must."""
    share_timings: bool = False
    """In lockstep, give every replica the slowest one's step time."""
    scheduler_cls: str | None = None
    """A scheduler of your own, as package.module:Class."""
    vllm: str | None = Field(None, min_length=1)
    """Start this `vllm` executable, with the plug-in, in place of our engine."""
    vllm_args: tuple[str, ...] = ()
    """vLLM's own flags. On a command line, they may also follow `--`."""

    @field_validator("vllm_args", mode="before")
    @classmethod
    def _as_words(cls, value: object) -> object:
        return shlex.split(value) if isinstance(value, str) else value

    @model_validator(mode="after")
    def _applicable(self) -> Self:
        if self.kv_cache_memory_bytes and self.kv_tokens:
            raise ValueError("give kv_cache_memory_bytes or kv_tokens, not both")
        if self.share_timings and not self.lockstep:
            raise ValueError("share_timings applies only with lockstep")
        if self.simulate:
            for name in _not_simulated(self.simulate):
                if name in self.model_fields_set:
                    hint = f"; to estimate it, simulate one of {', '.join(GPUS)}"
                    raise ValueError(
                        f"{name} does not apply with simulate, which loads no model"
                        + (hint if name in GPU_ESTIMATE_OPTIONS else "")
                    )
        if self.vllm and "draft_tokens" in self.model_fields_set:
            config = json.dumps({"method": "ngram", "num_speculative_tokens": self.draft_tokens})
            raise ValueError(
                "draft_tokens does not apply with vllm; give vLLM's own flag after --: "
                f"--speculative-config '{config}'"
            )
        if self.vllm and (ours := self.model_fields_set.intersection(_OUR_ENGINE_ONLY)):
            raise ValueError(f"{min(ours)} does not apply with vllm; give vLLM's own flag after --")
        self._check_estimate()
        return self

    def _check_estimate(self) -> None:
        if self.vllm and self.target == "stepdeck":
            raise ValueError("target stepdeck does not apply with vllm")
        if is_gpu(self.simulate) and self.quantize == "int8":
            raise ValueError("quantize int8 is for CPUs; a GPU estimate takes fp8 or int4")
        if not (flag := self.vllm_estimate_flag):
            return
        if not self.simulate:
            raise ValueError(
                f"our engine has no {flag}: estimate it with --simulate GPU, or serve with --vllm "
                "and give vLLM's own flag after --"
            )
        if self.target == "stepdeck":
            raise ValueError(f"our engine has no {flag} on a GPU; give --target vllm")

    @property
    def vllm_estimate_flag(self) -> str | None:
        """A flag that was given and that only an estimate of vLLM can honour."""
        if (self.tensor_parallel_size or 1) > 1:
            return f"--tensor-parallel-size {self.tensor_parallel_size}"
        if self.quantize == "fp8" or (self.quantize and self.simulate):
            return f"--quantize {self.quantize}"
        return "--kv-cache-dtype fp8" if self.kv_cache_dtype == "fp8" else None

    def merged(self, change: Mapping[str, Any], source: str | None = None) -> "EngineOptions":
        """These options under a more specific `change`, less those that it rules out."""
        kept = self.model_dump(exclude_unset=True)
        simulate = change.get("simulate") or self.simulate
        if is_gpu(simulate) and not self.simulate:
            kept.pop("quantize", None)  # it was meant for a CPU
        for one, other in ((("simulate",), _not_simulated(simulate)), *_MUTUALLY_EXCLUSIVE):
            for named, displaced in ((one, other), (other, one)):
                if any(change.get(key) for key in named):
                    kept = {key: value for key, value in kept.items() if key not in displaced}
        merged = EngineOptions.parse(kept | dict(change), source)
        if "vllm_args" in change and (earlier := kept.get("vllm_args")):  # vLLM takes the last
            return merged.model_copy(update={"vllm_args": (*earlier, *merged.vllm_args)})
        return merged
