"""A checkpoint's own tokenizer, and its chat template."""

import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from engine_bridge.checkpoint.vocabulary import read_tokenizer
from engine_bridge.native.text.chat import ChatTemplate
from engine_bridge.native.text.tokenizer import Message

# The tokenizer's thread pool would compete with the model's.
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")


class PretrainedTokenizer:
    def __init__(self, folder: Path) -> None:
        self._tokenizer = read_tokenizer(folder)
        added = self._tokenizer.get_added_tokens_decoder().items()
        self.special_tokens = {number: token.content for number, token in added if token.special}
        self._folder = folder

    def encode(self, text: str, special_tokens: bool = True) -> list[int]:
        # Only the batch calls release the GIL.
        [encoding] = self._tokenizer.encode_batch_fast([text], add_special_tokens=special_tokens)
        return list(encoding.ids)

    def decode(self, tokens: Sequence[int], special_tokens: bool = False) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=not special_tokens))

    def render_chat(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        return self._template.render(messages, variables)

    @property
    def chat_variables(self) -> set[str]:
        return self._template.variables

    @cached_property
    def _template(self) -> ChatTemplate:
        """Read on first use, since a model with no chat template can still complete text."""
        return ChatTemplate(self._folder)
