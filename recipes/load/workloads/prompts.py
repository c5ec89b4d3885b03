"""Prompts described by their parts, and rendered when sent, so that a load takes little memory."""

import secrets
import zlib
from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Self

import numpy as np
from numpy.typing import NDArray

from engine_bridge.step.hashes import token_array
from recipes.load.datasets.rows import BYTES_PER_TOKEN, Message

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

    def draw(self, salt: int, low: int, high: int) -> "array[int]":
        draw = _cached_draw if self.length <= _LONGEST_CACHED else _random_draw
        return _as_tokens(draw((salt, *self.key), low, high, self.length))

    def without_first(self, count: int) -> Self:
        return replace(self, length=self.length - count)


@dataclass(frozen=True, slots=True)
class EarlierReply(Filler):
    """Where a prompt repeats another request's reply. Only a simulated engine's reply is known
    beforehand, so for any other this is filler."""


@dataclass(frozen=True, slots=True)
class Blocks:
    """Random tokens in blocks. Blocks with one id are equal, in whichever prompt they are."""

    seed: int
    ids: tuple[int, ...]
    block_tokens: int
    length: int
    start: int = 0

    def draw(self, salt: int, low: int, high: int) -> "array[int]":
        # A generator for each block would cost more than a block of 16 takes to compute.
        key = np.random.SeedSequence((salt, self.seed)).generate_state(1, np.uint64)
        ids = np.array([block_id % 2**64 for block_id in self.ids], np.uint64)
        block, place = np.divmod(np.arange(self.start, self.start + self.length), self.block_tokens)
        mixed = _mixed(_mixed(ids ^ key)[block] + place.astype(np.uint64))
        return _as_tokens(low + (mixed % np.uint64(high - low)).astype(int))

    def without_first(self, count: int) -> Self:
        return replace(self, start=self.start + count, length=self.length - count)


def _mixed(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's scrambling, after which near values have unrelated bits."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        values = (values ^ (values >> np.uint64(shift))) * np.uint64(factor)
    return values


def _random_draw(seed: tuple[int, ...], low: int, high: int, length: int) -> NDArray[np.uint16]:
    return np.random.default_rng(seed).integers(low, high, length).astype(np.uint16)


# Each trial of a search sends the same prompts, and seeding a generator takes as long as a step.
_LONGEST_CACHED = 8192
_cached_draw = lru_cache(maxsize=4096)(_random_draw)  # 64 MiB at most


def _as_tokens(drawn: NDArray[np.integer]) -> "array[int]":
    return token_array(drawn.astype(np.uint32).tobytes())


@dataclass(frozen=True, slots=True)
class EarlierOutput:
    """An earlier turn's output. `filler` stands in for tokens whose ids the server did not give."""

    tokens: Sequence[int]
    text: str
    filler: Filler


SyntheticPiece = Filler | Blocks
Piece = SyntheticPiece | EarlierOutput | str


@dataclass(slots=True, eq=False)
class Transcript:
    """A conversation's earlier turns in one trial. Each part is held and rendered only once."""

    unrendered: list[Piece | Message] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)
    tokens: "array[int]" = field(default_factory=token_array)  # a target fills in this or `text`
    text: str = ""

    def add(self, *parts: Piece | Message) -> None:
        self.unrendered += parts
        self.messages += (part for part in parts if isinstance(part, Message))

    def take_unrendered(self) -> list[Piece | Message]:
        parts, self.unrendered = self.unrendered, []
        return parts

    def forget(self) -> None:
        self.unrendered, self.messages, self.tokens, self.text = [], [], token_array(), ""


@dataclass(frozen=True, slots=True)
class RequestSpec:
    """What one request asks for. `pieces` go before the first message, if there are messages."""

    pieces: tuple[Piece, ...]
    max_tokens: int
    output_tokens: int | None  # None leaves the stop to the model
    messages: tuple[Message, ...] = ()
    likely_tokens: int | None = None  # where a simulation puts a natural stop
    earlier: Transcript | None = None  # goes before the pieces, until this turn has ended
    earlier_tokens: int | None = 0  # its length; None for real text
    priority: int = 0
    user: str | None = None  # the tenant
    replica: int | None = None  # where a simulation must send it; None leaves that to routing
    # The rest are for a conversation's later turns.
    kept_tokens: int | None = None  # of the turns and replies so far; None keeps them all
    pause_s: float = 0.0  # after the last reply
    not_before_s: float = 0.0  # after the conversation began

    @property
    def prompt_tokens(self) -> int | None:
        """The prompt's length; None for real text, which only the server can count."""
        total = self.earlier_tokens
        for piece in self.pieces:
            if total is None or isinstance(piece, str):
                return None
            total += (piece.filler if isinstance(piece, EarlierOutput) else piece).length
        return None if self.messages else total


@dataclass(frozen=True, slots=True)
class Renderer:
    """Turns request specs into prompts. `salt` defeats a prefix cache that cannot be reset."""

    vocab_size: int = _LAST_TOKEN
    salt: int = 0
    # A simulated engine's output of that length, after those tokens.
    reply_to: Callable[[Sequence[int], int], "array[int]"] | None = None

    @property
    def _token_range(self) -> tuple[int, int]:
        size = self.vocab_size
        return min(_FIRST_TOKEN, size // 8), min(_LAST_TOKEN, size - size // 16)

    def tokens(self, spec: RequestSpec) -> "array[int]":
        """The prompt as token ids. Text becomes stand-in tokens that keep its shared prefixes."""
        own = self._tokens_of((*spec.pieces, *spec.messages))
        if not (earlier := spec.earlier):
            return own
        earlier.tokens += self._tokens_of(earlier.take_unrendered())
        if spec.kept_tokens:
            del earlier.tokens[spec.kept_tokens :]
        return earlier.tokens + own

    def text(self, spec: RequestSpec) -> str:
        salt = f"[{self.salt:x}] " if self.salt and spec.prompt_tokens is None else ""
        if earlier := spec.earlier:
            earlier.text += self._text_of(earlier.take_unrendered())
            if kept := spec.kept_tokens:  # a word stands for a token, and a space begins it
                earlier.text = " ".join(earlier.text.split(" ")[: kept + 1])
        return salt + (earlier.text if earlier else "") + self._text_of(spec.pieces)

    def messages(self, spec: RequestSpec) -> list[dict[str, str]]:
        messages = (*(spec.earlier.messages if spec.earlier else ()), *spec.messages)
        chat = [{"role": message.role, "content": message.content} for message in messages]
        chat = chat or [{"role": "user", "content": ""}]
        chat[0]["content"] = self.text(spec) + chat[0]["content"]
        return chat

    def _tokens_of(self, parts: Iterable[Piece | Message]) -> "array[int]":
        tokens = token_array()
        for part in parts:
            if type(part) is EarlierReply and self.reply_to and tokens:
                tokens += self.reply_to(tokens, part.length)
            elif isinstance(part, SyntheticPiece):
                tokens += part.draw(self.salt, *self._token_range)
            elif isinstance(part, EarlierOutput):
                tokens.extend(part.tokens or part.filler.draw(self.salt, *self._token_range))
            else:
                tokens.extend(
                    self._placeholder_tokens(part if isinstance(part, str) else part.content)
                )
        return tokens

    def _text_of(self, parts: Iterable[Piece | Message]) -> str:
        texts: list[str] = []
        for part in parts:
            if isinstance(part, SyntheticPiece):
                texts += (f" {_WORDS[word]}" for word in part.draw(self.salt, 0, len(_WORDS)))
            elif not isinstance(part, Message):
                texts.append(part if isinstance(part, str) else part.text)
        return "".join(texts)

    def _placeholder_tokens(self, text: str) -> list[int]:
        data, (low, high) = text.encode(errors="replace"), self._token_range
        return [
            low + zlib.crc32(data[start : start + BYTES_PER_TOKEN]) % (high - low)
            for start in range(0, len(data), BYTES_PER_TOKEN)
        ]


def new_salt() -> int:
    return 1 + secrets.randbits(32)
