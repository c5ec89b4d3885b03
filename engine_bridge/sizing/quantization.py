"""How many bits each matrix keeps under --quantize. The format is in the CPU kernels' blocks.h."""

from engine_bridge.checkpoint.shape import ModelShape
from engine_bridge.checkpoint.tensors import Role
from engine_bridge.protocol.options import Quantization
from engine_bridge.support.arithmetic import ceil_div

BLOCK = 64
ACTIVATION_BLOCK_BYTES = BLOCK + 8
_HEADER_BYTES = 4
# Narrower models have too little redundancy for 4 bits: SmolLM2-135M diverges four times as far.
_NARROWEST_FOR_4_BITS = 1024


def weight_bits(quantize: Quantization, shape: ModelShape, role: Role) -> int:
    """int4 spends more on the matrices whose errors reach the logits most."""
    if quantize == "int8" or role == "vocabulary":
        return 8
    return 5 if role == "project" or shape.hidden_size < _NARROWEST_FOR_4_BITS else 4


def quantized_bytes(outputs: int, inputs: int, bits: int) -> int:
    return outputs * ceil_div(inputs, BLOCK) * (_HEADER_BYTES + bits * BLOCK // 8)
