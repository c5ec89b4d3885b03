"""Prompts described by their parts, and rendered when sent, so that a load takes little memory."""

import zlib
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from recipes.datasets.rows import Message

BYTES_PER_TOKEN = 4  # where no tokenizer is at hand

# Filler avoids both ends of a vocabulary, where the special tokens are.
_FIRST_TOKEN, _LAST_TOKEN = 1000, 30_000

# Each word is one token, with its space, in the common vocabularies.
_WORDS = """
the of and to in is that for it as was with be by on not he this are or his from at which but have
an had they you were their one all we can her has there been if more when will would who so no time
out up into them then she many some these two may other part over new after also first work way
""".split()  # noqa: SIM905


@dataclass(frozen=True, slots=True)
class Filler:
    """Random tokens. Fillers with one key begin alike, which is how prompts share a prefix."""

    key: tuple[int, ...]
    length: int

    def draw(self, salt: int, low: int, high: int) -> list[int]:
        generator = np.random.default_rng((salt, *self.key))
        drawn: list[int] = _numbers()[generator.integers(low, high, self.length)].tolist()
        return drawn


@cache
def _numbers() -> NDArray[np.object_]:
    """One shared int for each token id: queued prompts then take a fifth of the memory."""
    return np.arange(_LAST_TOKEN).astype(object)


@dataclass(frozen=True, slots=True)
class Reply:
    """An earlier turn's output. `filler` stands in for tokens whose ids the server did not give."""

    tokens: list[int]
    text: str
    filler: Filler


Piece = Filler | Reply | str


@dataclass(frozen=True, slots=True)
class RequestSpec:
    """What one request asks for. `pieces` go before the first message, if there are messages."""

    pieces: tuple[Piece, ...]
    max_tokens: int
    output_tokens: int | None  # None leaves the stop to the model
    messages: tuple[Message, ...] = ()
    likely_tokens: int | None = None  # where a simulation puts a natural stop

    @property
    def prompt_tokens(self) -> int | None:
        """The prompt's length; None for real text, which only the server can count."""
        total = 0
        for piece in self.pieces:
            if isinstance(piece, str):
                return None
            total += (piece.filler if isinstance(piece, Reply) else piece).length
        return None if self.messages else total


@dataclass(frozen=True, slots=True)
class Renderer:
    """Turns specs into prompts. A salt makes every prompt new to a cache that cannot be reset."""

    vocab_size: int = _LAST_TOKEN
    salt: int = 0

    @property
    def _token_range(self) -> tuple[int, int]:
        size = self.vocab_size
        return min(_FIRST_TOKEN, size // 8), min(_LAST_TOKEN, size - size // 16)

    def tokens(self, spec: RequestSpec) -> list[int]:
        """The prompt as token ids. Text becomes stand-in tokens that keep its shared prefixes."""
        tokens: list[int] = []
        for piece in (*spec.pieces, *(message.content for message in spec.messages)):
            if isinstance(piece, Reply):
                tokens += piece.tokens or piece.filler.draw(self.salt, *self._token_range)
            elif isinstance(piece, Filler):
                tokens += piece.draw(self.salt, *self._token_range)
            else:
                tokens += self._stand_ins(piece)
        return tokens

    def text(self, spec: RequestSpec) -> str:
        parts = [f"[{self.salt:x}] "] if self.salt and spec.prompt_tokens is None else []
        for piece in spec.pieces:
            if isinstance(piece, Filler):
                parts += (f" {_WORDS[word]}" for word in piece.draw(self.salt, 0, len(_WORDS)))
            else:
                parts.append(piece if isinstance(piece, str) else piece.text)
        return "".join(parts)

    def messages(self, spec: RequestSpec) -> list[dict[str, str]]:
        chat = [{"role": message.role, "content": message.content} for message in spec.messages]
        chat = chat or [{"role": "user", "content": ""}]
        chat[0]["content"] = self.text(spec) + chat[0]["content"]
        return chat

    def _stand_ins(self, text: str) -> list[int]:
        data, (low, high) = text.encode(errors="replace"), self._token_range
        return [
            low + zlib.crc32(data[start : start + BYTES_PER_TOKEN]) % (high - low)
            for start in range(0, len(data), BYTES_PER_TOKEN)
        ]
