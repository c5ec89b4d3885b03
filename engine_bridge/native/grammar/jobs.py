"""The messages between a grammar worker and the process that it works for."""

from typing import Literal

from msgspec import Struct

from engine_bridge.step.guide import Mask

Kind = Literal["json_schema", "regex", "choice", "grammar", "lark"]


class ForkServerConfig(Struct):
    """Without a tokenizer, the workers can check grammars but not follow them."""

    fd: int = -1
    tokenizer: str = ""
    vocab_size: int = 0
    eos_tokens: list[int] = []


class GrammarSource(Struct, frozen=True):
    """A constraint as its client wrote it."""

    kind: Kind
    text: str
    lenient: bool = False  # passes over the keywords of a schema that cannot be enforced


class CheckGrammar(Struct, tag=True):
    sources: tuple[GrammarSource, ...]


class CompileGrammar(Struct, tag=True):
    """The worker stays after this job, and answers each `Round`."""

    grammar: str


class GrammarJob(Struct):
    work: CheckGrammar | CompileGrammar
    cpu_seconds: float


class Translation(Struct):
    grammar: str
    rule: str  # the same, as the right-hand side of a Lark rule


class Checked(Struct, tag=True):
    translations: list[Translation]


class Allowed(Struct, array_like=True):
    mask: Mask
    may_end: bool  # the text so far is a whole match


class Compiled(Struct, tag=True):
    first: Allowed
    end_tokens: frozenset[int]
    memory_bytes: int


class Refused(Struct, tag=True):
    cause: str  # may quote the grammar
    source: int | None = None  # which of a check's sources it is about


class Ask(Struct, array_like=True):
    guide: int
    fresh: list[int]  # the reply's tokens since the last ask
    drafts: list[int]


class Round(Struct, array_like=True):
    """One step's asks. Each gets an `Answer`, in order."""

    asks: list[Ask]
    closed: list[int]  # guides that have ended


class Answer(Struct, array_like=True):
    allowed: list[Allowed]
    memory_bytes: int
    error: str = ""
