"""Builds the C library's model struct. It points into tensors that the caller must keep alive."""

from dataclasses import asdict

from torch import Tensor

from engine_bridge.checkpoint.shape import ModelShape, Rope
from engine_bridge.native.runtime.cpu import structs
from engine_bridge.native.runtime.pages import Pages
from engine_bridge.native.runtime.weights import DeltaWeights, LayerWeights, Weights


def address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def bind(
    shape: ModelShape, weights: Weights[structs.CMatrix], pages: Pages, ropes: dict[Rope, Tensor]
) -> structs.CModel:
    """The model as a C struct. `ropes` holds the frequencies of each rope that a layer uses."""
    layers = [_layer(layer) for layer in weights.layers]
    for index, (layer, kind) in enumerate(zip(layers, shape.layers, strict=True)):
        layer.group, layer.page_offset = pages.sites[index].group, pages.sites[index].offset
        if kind.rope:
            layer.rope, layer.window = list(ropes).index(kind.rope), kind.window
    c_ropes = [
        structs.CRope(address(table), r.dim, r.trained_length, r.amplitude, r.query_growth)
        for r, table in ropes.items()
    ]
    return structs.CModel(
        embedding=weights.embedding,
        head=weights.head,
        final_norm=address(weights.final_norm),
        layers=(structs.CLayer * len(layers))(*layers),
        ropes=(structs.CRope * len(c_ropes))(*c_ropes),
        pool=address(pages.data),
        block_bytes=pages.layout.block_bytes,
        layer_count=len(layers),
        rope_count=len(c_ropes),
        page_tokens=pages.layout.page_tokens,
        hidden_size=shape.hidden_size,
        heads=shape.heads,
        kv_heads=shape.kv_heads,
        head_dim=shape.head_dim,
        gelu=shape.activation == "gelu_tanh",
        gated_attention=shape.gated_attention,
        attention_scale=shape.attention_scale,
        embedding_scale=shape.embedding_scale,
        norm_eps=shape.norm_eps,
        delta=structs.CDeltaShape(**asdict(shape.delta) if shape.delta else {}),
    )


def _layer(weights: LayerWeights[structs.CMatrix]) -> structs.CLayer:
    mixer = weights.mixer
    layer = structs.CLayer(
        project=mixer.project,
        out=mixer.out,
        gate_up=weights.gate_up,
        down=weights.down,
        mixer_norm=address(weights.mixer_norm),
        mlp_norm=address(weights.mlp_norm),
        mixer_post_norm=address(weights.mixer_post_norm),
        mlp_post_norm=address(weights.mlp_post_norm),
    )
    if isinstance(mixer, DeltaWeights):
        layer.conv, layer.delta_norm = address(mixer.conv), address(mixer.norm)
        layer.decay_rate, layer.decay_bias = address(mixer.decay_rate), address(mixer.decay_bias)
    else:
        layer.q_norm, layer.k_norm = address(mixer.q_norm), address(mixer.k_norm)
    return layer
