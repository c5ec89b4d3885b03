"""The tokenizer interface."""

from collections.abc import Hashable, Mapping, Sequence, Set
from typing import Any, Protocol

Message = Mapping[str, Any]


class Tokenizer(Hashable, Protocol):
    @property
    def special_tokens(self) -> Mapping[int, str]:
        """The text of each token that `decode` leaves out by default."""

    @property
    def added_tokens(self) -> Mapping[str, int]:
        """Ids of the added tokens, special or not, by their text. These are never split."""

    @property
    def chat_source(self) -> str:
        """The chat template as it is written."""

    @property
    def chat_variables(self) -> Set[str]:
        """The variables that the chat template reads."""

    def encode(self, text: str, special_tokens: bool = True) -> list[int]:
        """`special_tokens` adds the tokens that the model expects around a text, such as BOS."""

    def decode(self, tokens: Sequence[int], special_tokens: bool = False) -> str: ...

    def token_bytes(self, token: int) -> bytes:
        """The token's bytes in the middle of a text. They may be part of a character."""

    def render_chat(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        """A conversation as text that already has its special tokens."""
