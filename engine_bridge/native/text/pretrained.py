"""A checkpoint's own tokenizer, from tokenizer.json."""

import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from engine_bridge.native.text.chat import ChatTemplate
from engine_bridge.native.text.tokenizer import Message
from engine_bridge.protocol.errors import BadInput
from engine_bridge.support.files import read_utf8

# The tokenizer's thread pool would compete with the model's.
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")


class PretrainedTokenizer:
    def __init__(self, folder: Path) -> None:
        path = folder / "tokenizer.json"
        if not path.exists():
            raise BadInput(
                f"{folder} has no tokenizer.json; save one there with transformers' "
                f"AutoTokenizer.save_pretrained"
            )
        source = read_utf8(path)
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(source)
        except Exception as error:  # the library raises nothing narrower
            raise BadInput(f"{path} is not a tokenizer: {error}") from None
        # Some tokenizers were saved with these on, which would cut or pad prompts in silence.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._folder = folder

    def encode(self, text: str, special_tokens: bool = True) -> list[int]:
        # Only the batch calls release the GIL.
        [encoding] = self._tokenizer.encode_batch_fast([text], add_special_tokens=special_tokens)
        return list(encoding.ids)

    def decode(self, tokens: Sequence[int], special_tokens: bool = False) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=not special_tokens))

    def render_chat(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        return self._template.render(messages, variables)

    @cached_property
    def _template(self) -> ChatTemplate:
        """Read on first use, since a model with no chat template can still complete text."""
        return ChatTemplate(self._folder)
