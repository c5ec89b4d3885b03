"""Chooses a tokenizer. Each is imported only if it is needed."""

from pathlib import Path

from engine_bridge.native.text.tokenizer import Tokenizer


def load_tokenizer(folder: str | None, vocab_size: int) -> Tokenizer:
    """A model's own tokenizer, or with no folder the simulator's."""
    if folder is None:
        from engine_bridge.native.text.simulated import SimulatedTokenizer

        return SimulatedTokenizer(vocab_size)
    from engine_bridge.native.text.pretrained import PretrainedTokenizer

    return PretrainedTokenizer(Path(folder))
