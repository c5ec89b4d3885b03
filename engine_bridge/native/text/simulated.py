"""A tokenizer for simulated engines, which download nothing."""

import codecs
import re
from collections.abc import Mapping, Sequence
from itertools import product
from string import ascii_lowercase
from typing import Any

from engine_bridge.native.text.tokenizer import Message

_PIECE = re.compile(rb" ?[a-z]{1,3}|.", re.DOTALL)
_AS_LATIN_1 = "stepdeck-latin-1"


def _as_latin_1(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("latin-1"), error.end


codecs.register_error(_AS_LATIN_1, _as_latin_1)


class SimulatedTokenizer:
    """Runs of up to three letters, then bytes: about three characters of English a token.

    Any text comes back as it went in, and any token on its own gives some text.
    """

    def __init__(self, vocab_size: int) -> None:
        self.special_tokens: dict[int, str] = {}
        self.added_tokens: dict[str, int] = {}
        self.chat_source = ""
        self.chat_variables = {"messages", "add_generation_prompt"}
        runs = [
            bytes(letters)
            for length in (1, 2, 3)
            for letters in product(ascii_lowercase.encode(), repeat=length)
        ]
        words = [piece for run in runs for piece in (run, b" " + run) if len(piece) > 1]
        self._pieces = words[: max(0, vocab_size - 256)] + [bytes([byte]) for byte in range(256)]
        self._ids = {piece: token for token, piece in enumerate(self._pieces)}
        self._first_byte = len(self._pieces) - 256

    def encode(self, text: str, special_tokens: bool = True) -> list[int]:
        tokens: list[int] = []
        for piece in _PIECE.findall(text.encode()):
            token = self._ids.get(piece)
            tokens += [self._first_byte + byte for byte in piece] if token is None else [token]
        return tokens

    def decode(self, tokens: Sequence[int], special_tokens: bool = False) -> str:
        pieces, count = self._pieces, len(self._pieces)
        return b"".join([pieces[token % count] for token in tokens]).decode(errors=_AS_LATIN_1)

    def token_bytes(self, token: int) -> bytes:
        return self._pieces[token % len(self._pieces)]

    def render_chat(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        turns = "".join(f"{message['role']}: {message['content']}\n" for message in messages)
        return turns + ("assistant: " if variables.get("add_generation_prompt", True) else "")
