"""A checkpoint's own tokenizer, and its chat template."""

import os
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from engine_bridge.checkpoint.vocabulary import read_tokenizer
from engine_bridge.native.text.chat import ChatTemplate
from engine_bridge.native.text.tokenizer import Message

# The tokenizer's thread pool would compete with the model's.
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

# A byte-level vocabulary spells the bytes that do not print with the characters from U+0100 on.
_PRINTED = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTED} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted({*range(0x100)} - {*_PRINTED}))
}


class PretrainedTokenizer:
    def __init__(self, folder: Path) -> None:
        self._tokenizer = read_tokenizer(folder)
        added = self._tokenizer.get_added_tokens_decoder().items()
        self.special_tokens = {number: token.content for number, token in added if token.special}
        self.added_tokens = {token.content: number for number, token in added}
        self._folder = folder

    def encode(self, text: str, special_tokens: bool = True) -> list[int]:
        # Only the batch calls release the GIL.
        [encoding] = self._tokenizer.encode_batch_fast([text], add_special_tokens=special_tokens)
        return list(encoding.ids)

    def decode(self, tokens: Sequence[int], special_tokens: bool = False) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=not special_tokens))

    def token_bytes(self, token: int) -> bytes:
        once = self.decode([token], special_tokens=True)
        if "\ufffd" not in once:  # the first of two may lose its space, but not the second
            return self.decode([token, token], special_tokens=True)[len(once) :].encode()
        piece = self._tokenizer.id_to_token(token) or ""
        if byte := re.fullmatch("<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(byte[1])
        return (
            bytes(map(_BYTE_OF.__getitem__, piece))
            if _BYTE_OF.keys() >= set(piece)
            else once.encode()
        )

    def render_chat(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        return self._template.render(messages, variables)

    @property
    def chat_source(self) -> str:
        return self._template.source

    @property
    def chat_variables(self) -> set[str]:
        return self._template.variables

    @cached_property
    def _template(self) -> ChatTemplate:
        """The chat template, read on first use, since a model with none can still complete text."""
        return ChatTemplate(self._folder)
