"""The tensors that a checkpoint of a given shape holds."""

from typing import Literal

from engine_bridge.checkpoint.shape import DeltaShape, ModelShape

Sizes = dict[str, tuple[int, ...]]
# "vocabulary" is the embedding or the head; with tied embeddings one matrix serves as both.
# "project" makes a mixer's inputs, such as queries, keys and values.
Role = Literal["vocabulary", "project", "gate_up", "plain"]

EMBEDDING = "embed_tokens.weight"
HEAD = "lm_head.weight"


def tensor_sizes(shape: ModelShape) -> Sizes:
    """Each tensor's size, by its name in transformers less a prefix such as `model.`."""
    hidden = shape.hidden_size
    sizes: Sizes = {EMBEDDING: (shape.vocab_size, hidden), "norm.weight": (hidden,)}
    if not shape.tied_embeddings:
        sizes[HEAD] = sizes[EMBEDDING]
    norms = ["input", "post_attention"]
    if shape.post_norms:
        norms += ["pre_feedforward", "post_feedforward"]
    shared: Sizes = {f"{norm}_layernorm.weight": (hidden,) for norm in norms}
    shared |= _linear("mlp.gate_proj", shape.mlp_size, hidden, shape.mlp_bias)
    shared |= _linear("mlp.up_proj", shape.mlp_size, hidden, shape.mlp_bias)
    shared |= _linear("mlp.down_proj", hidden, shape.mlp_size, shape.mlp_bias)
    for index, layer in enumerate(shape.layers):
        if shape.delta and layer.kind == "recurrent":
            mixer = _delta(shape.delta, hidden)
        else:
            mixer = _attention(shape)
        sizes |= {f"layers.{index}.{name}": size for name, size in (mixer | shared).items()}
    return sizes


def role_of(name: str) -> Role:
    """The role of the matrix that a tensor becomes, or becomes part of."""
    if name in (EMBEDDING, HEAD):
        return "vocabulary"
    if name.split(".")[-2] in ("o_proj", "out_proj", "down_proj"):
        return "plain"
    return "gate_up" if ".mlp." in name else "project"


def _linear(name: str, outputs: int, inputs: int, bias: bool = False) -> Sizes:
    sizes: Sizes = {f"{name}.weight": (outputs, inputs)}
    if bias:
        sizes[f"{name}.bias"] = (outputs,)
    return sizes


def _attention(shape: ModelShape) -> Sizes:
    hidden = shape.hidden_size
    queries = shape.query_width * (1 + shape.gated_attention)
    sizes = _linear("self_attn.q_proj", queries, hidden, shape.qkv_bias)
    sizes |= _linear("self_attn.k_proj", shape.kv_width, hidden, shape.qkv_bias)
    sizes |= _linear("self_attn.v_proj", shape.kv_width, hidden, shape.qkv_bias)
    sizes |= _linear("self_attn.o_proj", hidden, shape.query_width, shape.out_bias)
    if shape.qk_norm:
        sizes |= {f"self_attn.{side}_norm.weight": (shape.head_dim,) for side in "qk"}
    return sizes


def _delta(delta: DeltaShape, hidden: int) -> Sizes:
    return {
        "linear_attn.in_proj_qkv.weight": (delta.conv_width, hidden),
        "linear_attn.in_proj_z.weight": (delta.value_width, hidden),
        "linear_attn.in_proj_b.weight": (delta.value_heads, hidden),
        "linear_attn.in_proj_a.weight": (delta.value_heads, hidden),
        "linear_attn.conv1d.weight": (delta.conv_width, 1, delta.conv_kernel),
        "linear_attn.A_log": (delta.value_heads,),
        "linear_attn.dt_bias": (delta.value_heads,),
        "linear_attn.norm.weight": (delta.value_dim,),
        "linear_attn.out_proj.weight": (hidden, delta.value_width),
    }
