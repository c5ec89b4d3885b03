"""Converts a Llama checkpoint of bfloat16 tensors for llama.cpp. Runs in the peer's interpreter.

python -m benchmarks.cpu.gguf_file CHECKPOINT FOLDER WEIGHTS...
"""

import json
import sys
from pathlib import Path

import gguf
import llama_cpp as llama
import numpy as np
import safetensors


def write_gguf(folder: Path, path: Path, weights: str) -> None:
    """`weights` is bf16 or f16. The file has no tokenizer."""
    config = json.loads((folder / "config.json").read_text())
    head_dim = config["hidden_size"] // config["num_attention_heads"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(head_dim)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    tensors = safetensors.deserialize((folder / "model.safetensors").read_bytes())
    for source, tensor in sorted(tensors, key=lambda entry: entry[0]):
        name = names.get_name(source, try_suffixes=(".weight",))
        bits = np.frombuffer(tensor["data"], np.uint16).reshape(tensor["shape"])
        if source.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbouring entries; the checkpoint, entries half a head apart.
            bits = (
                bits.reshape(-1, 2, head_dim // 2, bits.shape[1]).swapaxes(1, 2).reshape(bits.shape)
            )
        wide = (bits.astype(np.uint32) << 16).view(np.float32)
        if bits.ndim == 1:
            writer.add_tensor(name, wide)
        elif weights == "f16":
            writer.add_tensor(name, wide.astype(np.float16))
        else:
            writer.add_tensor(name, bits, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def converted(checkpoint: Path, folder: Path, weights: str) -> Path:
    """`weights` may also be a quantisation, such as Q8_0. A file is made only once."""
    path = folder / f"{weights}.gguf"
    if path.exists():
        return path
    folder.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_suffix(".part")
    if weights in ("bf16", "f16"):
        write_gguf(checkpoint, unfinished, weights)
    else:
        options = llama.llama_model_quantize_default_params()
        options.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{weights}")
        whole = converted(checkpoint, folder, "bf16")
        if code := llama.llama_model_quantize(bytes(whole), bytes(unfinished), options):
            raise RuntimeError(f"llama_model_quantize returned {code}")
    return unfinished.rename(path)


if __name__ == "__main__":
    quiet = llama.llama_log_callback(lambda level, text, data: None)
    llama.llama_log_set(quiet, None)
    for name in sys.argv[3:]:
        converted(Path(sys.argv[1]), Path(sys.argv[2]), name)
