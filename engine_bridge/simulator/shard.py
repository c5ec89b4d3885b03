"""One card's part of a model under vLLM's tensor parallelism."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from engine_bridge.checkpoint.anatomy import Anatomy
from engine_bridge.checkpoint.precision import BITS, Precision
from engine_bridge.protocol.gpus import GPUS, GpuSpec
from engine_bridge.step.layout import LayerKind


class WeightSizes(NamedTuple):
    size_bytes: float = 0.0
    # The seconds that one token takes to pass all of them, at the card's published speed.
    wide_s: float = 0.0  # in 16-bit products
    narrow_s: float = 0.0  # in FP8 or FP4 products


@dataclass(frozen=True)
class Shard:
    model: Anatomy
    gpu: str
    cards: int
    precision: Precision

    @property
    def card(self) -> GpuSpec:
        return GPUS[self.gpu]

    @property
    def divides(self) -> bool:
        """Whether vLLM can divide the heads among that many cards."""
        model, cards = self.model, self.cards
        whole_heads = [model.heads, *([model.delta.key_heads] if model.delta else [])]
        kv_divides = model.kv_heads % cards == 0 or cards % model.kv_heads == 0
        return kv_divides and all(heads % cards == 0 for heads in whole_heads)

    def layer_count(self, kind: LayerKind) -> int:
        return sum(layer.kind == kind for layer in self.model.layers)

    @property
    def expert_layers(self) -> int:
        return sum(each.kind == "experts" for each in self.model.matrices)

    @cached_property
    def dense(self) -> WeightSizes:
        """What every token passes through, less the head."""
        return self._weights(experts=False)

    @cached_property
    def experts(self) -> WeightSizes:
        return self._weights(experts=True)

    @property
    def head_parameters(self) -> float:
        """The head, like the embedding, stays at 16 bits."""
        return self.model.vocab_size * self.model.hidden_size / self.cards

    @property
    def weights_bytes(self) -> int:
        tables = 1 if self.model.tied_embeddings else 2
        layers = self.dense.size_bytes + self.experts.size_bytes
        return round(layers + 2 * tables * self.head_parameters)

    @property
    def token_bytes(self) -> int:
        """One token's cache in one layer. KV heads are copied once they are fewer than cards."""
        itemsize = 1 if self.precision.fp8_cache else 2
        return max(self.model.kv_heads // self.cards, 1) * self.model.cached_width * itemsize

    @property
    def state_bytes(self) -> int:
        """One request's state in one recurrent layer."""
        delta = self.model.delta
        return delta.state_floats * self.model.state_itemsize // self.cards if delta else 0

    def _weights(self, *, experts: bool) -> WeightSizes:
        holders = {"whole": 1, "kv_heads": min(self.model.kv_heads, self.cards)}
        narrow_flops = {"fp8": self.card.fp8_flops, "nvfp4": self.card.fp4_flops}
        size_bytes = wide_s = narrow_s = 0.0
        for matrices in self.model.matrices:
            if (matrices.kind == "experts") != experts:
                continue
            parameters = matrices.parameters / holders.get(matrices.kind, self.cards)
            stored = self.precision.of_module(matrices.module)
            size_bytes += parameters * BITS[stored] / 8
            if self.precision.activations and (flops := narrow_flops.get(stored)):
                narrow_s += 2 * parameters / flops
            else:  # the weights are widened as they are read
                wide_s += 2 * parameters / self.card.flops
        return WeightSizes(size_bytes, wide_s, narrow_s)
