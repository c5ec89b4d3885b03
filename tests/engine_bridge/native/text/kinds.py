"""A small tokenizer of each kind, and folders that hold one."""

import json

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from engine_bridge.native.text.loading import load_tokenizer


def byte_level():
    """As GPT-2, Llama 3 and Qwen. Two tokens end amid a character."""
    merges = [("a", "b"), ("Ġ", "a"), ("©", "Ã"), ("b", "Ã")]
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def sentence_piece():
    """As Llama 2 and Mistral: a text's first space is dropped, and rare characters are bytes."""
    pieces = [f"<0x{byte:02X}>" for byte in range(256)] + ["▁", "a", "b", "▁a"]
    vocab = {piece: i for i, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocab, [("▁", "a")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    return tokenizer


def llama_2():
    """A file of the older kind, which puts a space before each stretch of text, and a start."""
    tokenizer = sentence_piece()
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), tokenizer.normalizer])
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 260)])
    return tokenizer


def unigram():
    pieces = ["<unk>", "▁", "a", "b", "▁a", "▁▁", "é", "\n"]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    return tokenizer


def saved(folder, tokenizer, **files):
    """Our tokenizer, loaded from a folder with these JSON files beside tokenizer.json."""
    tokenizer.save(str(folder / "tokenizer.json"))
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return load_tokenizer(str(folder), 0)
