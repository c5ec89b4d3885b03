"""The forward pass of every architecture, written once over operations that a backend supplies."""

from abc import abstractmethod

from torch import Tensor

from engine_bridge.native.runtime.backend import Backend, S
from engine_bridge.native.runtime.weights import AttentionWeights, DeltaWeights, M


class Decoder(Backend[M, S]):
    """A backend whose forward pass is made of the abstract operations below.

    Activations are [rows, width], in any dtype that the backend's own operations agree on. An
    operation's result may live in a buffer that the next call of that operation reuses.
    """

    def run(self, step: S) -> Tensor:
        weights = self.weights
        residual, update = self.embed(step), None
        for index, layer in enumerate(weights.layers):
            mixer = layer.mixer
            mixed = self.linear(self.add_norm(residual, update, layer.mixer_norm), mixer.project)
            if isinstance(mixer, DeltaWeights):
                mixed = self.recur(mixed, mixer, index, step)
            else:
                mixed = self.attend(mixed, mixer, index, step)
            if layer is weights.layers[-1]:
                # The cache is complete, and what remains matters only where a token is drawn.
                residual, mixed = self.sampled(residual, step), self.sampled(mixed, step)
            update = self._post_norm(self.linear(mixed, mixer.out), layer.mixer_post_norm)
            mixed = self.gated(self.add_norm(residual, update, layer.mlp_norm), layer.gate_up)
            update = self._post_norm(self.linear(mixed, layer.down), layer.mlp_post_norm)
        return self.logits(self.add_norm(residual, update, weights.final_norm))

    def _post_norm(self, update: Tensor, weight: Tensor | None) -> Tensor:
        return update if weight is None else self.add_norm(update, None, weight)

    @abstractmethod
    def embed(self, step: S) -> Tensor:
        """The first residual: each token's embedding times `embedding_scale`."""

    @abstractmethod
    def add_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor) -> Tensor:
        """Add `update` to `residual` in place; return the sum's RMS norm times `weight`."""

    @abstractmethod
    def linear(self, x: Tensor, matrix: M) -> Tensor: ...

    @abstractmethod
    def gated(self, x: Tensor, gate_up: M) -> Tensor:
        """activation(gate(x)) * up(x)."""

    @abstractmethod
    def attend(self, qkv: Tensor, weights: AttentionWeights[M], layer: int, step: S) -> Tensor:
        """Norm and rotate queries and keys, store keys and values, attend, and apply any gate."""

    @abstractmethod
    def recur(self, projected: Tensor, weights: DeltaWeights[M], layer: int, step: S) -> Tensor:
        """Convolve, run the gated delta rule, save states and checkpoints, then norm and gate."""

    @abstractmethod
    def sampled(self, x: Tensor, step: S) -> Tensor:
        """The batch's `sample_rows` of x. There may be none."""

    @abstractmethod
    def logits(self, x: Tensor) -> Tensor: ...
