"""transformers' `generate` on random weights of the same shape, with its default settings."""

import time
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM


class Peer:
    def __init__(self, config: dict[str, Any]) -> None:
        with torch.device("cuda"):
            model = AutoModelForCausalLM.from_config(
                AutoConfig.for_model(**config), dtype=torch.bfloat16
            )
        self._model = model.eval()
        self._model.generation_config.eos_token_id = None

    def batch_seconds(self, streams: int, prompt_tokens: int, output_tokens: int) -> float:
        size = (streams, prompt_tokens)
        prompts = torch.randint(self._model.config.vocab_size, size, device="cuda")
        torch.cuda.synchronize()
        began = time.perf_counter()
        output = self._model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            max_new_tokens=output_tokens,
            do_sample=False,
        ).cpu()
        assert output.shape[1] == prompt_tokens + output_tokens
        return time.perf_counter() - began
