"""ctypes mirrors of the structs in csrc/model.h and csrc/team.h, field for field."""

from ctypes import POINTER, Structure, c_float, c_int32, c_int64, c_void_p
from typing import Any


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class OpenMP(Structure):
    _fields_ = _fields(c_void_p, "parallel thread_number")


class CMatrix(Structure):
    _fields_ = (
        *_fields(c_void_p, "panels bias input_scales"),
        *_fields(c_int32, "outputs inputs bits gated"),
    )


class CRope(Structure):
    _fields_ = (
        ("frequencies", c_void_p),
        *_fields(c_int32, "dim trained_length"),
        *_fields(c_float, "amplitude query_growth"),
    )


class CLayer(Structure):
    _fields_ = (
        *_fields(CMatrix, "project out gate_up down"),
        *_fields(c_void_p, "mixer_norm mlp_norm mixer_post_norm mlp_post_norm q_norm k_norm"),
        *_fields(c_void_p, "conv decay_rate decay_bias delta_norm"),
        ("page_offset", c_int64),
        *_fields(c_int32, "group rope window"),
    )


class CDeltaShape(Structure):
    _fields_ = _fields(c_int32, "key_heads value_heads key_dim value_dim conv_kernel")


class CModel(Structure):
    _fields_ = (
        *_fields(CMatrix, "embedding head"),
        ("final_norm", c_void_p),
        ("layers", POINTER(CLayer)),
        ("ropes", POINTER(CRope)),
        ("pool", c_void_p),
        ("block_bytes", c_int64),
        *_fields(c_int32, "layer_count rope_count page_tokens"),
        *_fields(c_int32, "hidden_size heads kv_heads head_dim gelu gated_attention"),
        *_fields(c_float, "attention_scale embedding_scale norm_eps"),
        ("delta", CDeltaShape),
    )


class CBatch(Structure):
    _fields_ = (
        *_fields(c_void_p, "tokens positions starts tables sample_rows checkpoints"),
        *_fields(c_void_p, "logits workspace"),
        *_fields(c_int32, "rows sequences groups pages draws"),
    )
