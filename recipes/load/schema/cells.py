"""Cells: the workloads of a recipe."""

from collections.abc import Collection, Iterator
from datetime import date, time
from itertools import product
from math import prod
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from engine_bridge.protocol.errors import BadInput, unknown
from engine_bridge.protocol.policy import Policy, spell
from engine_bridge.protocol.validation import Integer, Number, Strict
from recipes.load.datasets.layouts import NAMED
from recipes.load.datasets.reading import FormatOptions
from recipes.load.schema.values import (
    MAX_REQUESTS,
    MAX_TOKENS,
    Count,
    Format,
    Length,
    PolicyChange,
    Positive,
    TimeUnit,
    Tokens,
    Word,
    plain_word,
    table,
)

MAX_CELLS = 1000

_SHORT_KEYS = {"max_num_seqs": "seats", "max_tokens": "max_tokens"}

EngineKind = Literal["cpu", "gpu"]
ArrivalProcess = Annotated[Literal["poisson", "uniform"], Word]


def _text(value: object) -> object:
    """The value as text: TOML reads ids, offsets and dates as such, but JSON must store them."""
    if isinstance(value, date | time):
        return value.isoformat()
    return str(value) if type(value) in (int, float) else value


Text = Annotated[str, BeforeValidator(_text)]


# Each item of a prompt file shows its own layout, so a layout's name says only where items lie.
_CONTAINERS = dict.fromkeys(("sharegpt", "messages", "openai_batch"), "json") | {"plain": "text"}

FLOOD = "flood"  # the tenant of a cell's flood


class Slo(Strict):
    """The limits that a request must meet to count towards goodput."""

    ttft_ms: Positive | None = None
    ttft_ms_per_token: Positive | None = None
    """Added to `ttft_ms` for each token of the request's prompt."""
    tpot_ms: Positive | None = None
    itl_ms: Positive | None = None
    """The request's longest gap between tokens."""
    e2e_ms: Positive | None = None


class Columns(Strict):
    """A trace's own names for its columns. An empty name says that it has no such column."""

    time: Text | None = None
    prompt: Text | None = Field(None, min_length=1)
    output: Text | None = Field(None, min_length=1)
    cached: Text | None = None
    session: Text | None = None
    user: Text | None = None
    pause: Text | None = None
    pause_after: Text | None = None


class BaseCell(Strict):
    name: Text = Field(min_length=1)
    policy: PolicyChange = {}
    temperature: Number = Field(0.0, ge=0)
    timeout_s: Positive | None = None
    """For each request, from when it is sent."""
    max_tokens: Tokens | None = None
    slo: Slo | None = None
    shared_prefix_tokens: Integer = Field(0, ge=0, le=MAX_TOKENS)
    turns: Integer = Field(1, ge=1, le=1000)
    think_s: Number = Field(0.0, ge=0, le=86_400)
    """The pause between a reply and the next turn."""
    tenants: Count | None = None
    """The conversations go to so many tenants in turn."""
    priority: Integer = 0
    priority_share: Number = Field(1.0, gt=0, le=1)
    """The share of the conversations that carry `priority`."""
    expect: Annotated[Literal["valid", "invalid"], Word] = "valid"
    only_on: Annotated[EngineKind, Word] | None = None
    """Leave the cell out on an engine of the other kind."""

    @model_validator(mode="after")
    def _bounded(self) -> Self:
        if (getattr(self, "count", None) or 1) * self.turns > MAX_REQUESTS:
            raise ValueError(f"count times turns is above the limit of {MAX_REQUESTS:,} requests")
        if self.think_s and self.turns == 1:
            raise ValueError("think_s is the pause between turns, so it needs turns above 1")
        if self.priority_share != 1 and not self.priority:
            raise ValueError("priority_share needs a priority other than 0")
        return self

    @classmethod
    def refusal(cls, key: str) -> str:
        if key in Policy.model_fields:
            return f"{key} is a policy key; write policy = {{{key} = ...}}"
        kind = cls.model_fields["kind"].default
        if owners := [name for name, cell in KINDS.items() if key in cell.model_fields]:
            return f"{key} does not apply to kind {kind!r}, only to {', '.join(owners)}"
        return super().refusal(key)


class SyntheticCell(BaseCell):
    prompt_tokens: Length
    output_tokens: Length
    count: Count
    system_tokens: Integer = Field(0, ge=0, le=MAX_TOKENS)
    """A system prompt that all conversations share, before the first turn's `prompt_tokens`."""

    @model_validator(mode="after")
    def _lengths_agree(self) -> Self:
        output, prompt = self.output_tokens, self.prompt_tokens
        if isinstance(output, int) and self.max_tokens and self.max_tokens < output:
            raise ValueError(f"max_tokens {self.max_tokens} is below output_tokens {output}")
        if isinstance(prompt, int) and self.shared_prefix_tokens > prompt:
            raise ValueError(
                f"shared_prefix_tokens {self.shared_prefix_tokens} is part of the prompt, so it "
                f"cannot exceed prompt_tokens {prompt}"
            )
        return self


class ClosedCell(SyntheticCell):
    """A fixed number of clients, each sending again as soon as it is answered."""

    kind: Literal["closed"] = "closed"
    concurrency: Count = 1


class RateCell(SyntheticCell):
    """Arrivals at a rate, whatever the server does."""

    kind: Literal["rate"] = "rate"
    qps: Positive
    arrivals: ArrivalProcess = "poisson"
    concurrency: Count | None = None
    """A limit on open requests. A wait for the limit counts as latency."""
    flood: Count | None = None
    """So many more conversations, which the tenant `flood` sends at once at the start."""

    @model_validator(mode="after")
    def _flood_fits(self) -> Self:
        if self.flood and self.concurrency:
            raise ValueError("a flood would take all of concurrency, so give only one of them")
        if (self.count + (self.flood or 0)) * self.turns > MAX_REQUESTS:
            raise ValueError(f"count and flood are above the limit of {MAX_REQUESTS:,} requests")
        return self


class InjectCell(SyntheticCell):
    """Cold prompts that land, one at a time, on running decodes."""

    kind: Literal["inject"] = "inject"
    background: Count
    background_prompt_tokens: Length = 512
    background_output_tokens: Length = 2048
    after_tokens: Tokens = 8
    output_tokens: Length = 1
    qps: Positive | None = None
    count: Count = 1
    window: Annotated[Literal["injection", "all"], Word] = "injection"
    background_finish: bool = False


class FileCell(BaseCell):
    format: Format | None = None
    prompt_column: Text | None = Field(None, min_length=1)

    def _check_format(self, formats: Collection[str]) -> None:
        if self.format not in (None, *formats):
            raise ValueError(unknown("format", str(self.format), formats))


class TraceCell(FileCell):
    """Arrival times and lengths from a file or a stored run."""

    kind: Literal["trace"] = "trace"
    path: str | None = None
    run: Text | None = None
    speed: Positive = 1.0
    count: Count | None = None
    since: Text | None = None
    until: Text | None = None
    too_long: Annotated[Literal["error", "skip", "clip"], Word] = "error"
    scale: Positive = Field(1.0, le=MAX_TOKENS)
    """Multiplies every length."""
    concurrency: Count | None = None
    qps: Positive | None = None
    """Arrivals for a file that has only lengths."""
    arrivals: ArrivalProcess = "poisson"
    time_unit: TimeUnit | None = None
    block_tokens: Tokens | None = None
    """What each of `hash_ids` stands for."""
    columns: Columns | None = None

    @property
    def stated(self) -> FormatOptions:
        columns = tuple(self.columns.model_dump(exclude_none=True).items()) if self.columns else ()
        return FormatOptions(
            self.format, self.prompt_column, self.time_unit, self.block_tokens, columns
        )

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        self._check_format((*NAMED, "table", "json"))
        if self.run is not None and self.stated != FormatOptions():
            raise ValueError(
                "format, columns, prompt_column, time_unit and block_tokens need a path"
            )
        if (self.path is None) == (self.run is None):
            raise ValueError("give either path or run")
        if self.qps and self.speed != 1:
            raise ValueError("qps replaces the trace's own times, so speed does not apply")
        return self


class PromptsCell(FileCell):
    """Real text, with natural stops."""

    kind: Literal["prompts"] = "prompts"
    path: str
    concurrency: Count | None = None
    qps: Positive | None = None
    arrivals: ArrivalProcess = "poisson"
    count: Count | None = None

    @property
    def stated(self) -> FormatOptions:
        return FormatOptions(_CONTAINERS.get(self.format or "", self.format), self.prompt_column)

    @model_validator(mode="after")
    def _known_format(self) -> Self:
        self._check_format(("text", "table", "json", *_CONTAINERS))
        if self.stated.format == "text" and self.prompt_column:
            raise ValueError('format "text" has no columns, so prompt_column does not apply')
        return self


Cell = ClosedCell | RateCell | InjectCell | TraceCell | PromptsCell

KINDS: dict[str, type[Cell]] = {
    "closed": ClosedCell,
    "rate": RateCell,
    "inject": InjectCell,
    "trace": TraceCell,
    "prompts": PromptsCell,
}


def _expand(values: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """One table for each combination of the lists' values, named `cell/key=value,...`."""
    policy = table(values.get("policy", {}))
    axes = {key: value for key, value in (values | policy).items() if isinstance(value, list)}
    if empty := [key for key, choices in axes.items() if not choices]:
        raise ValueError(f"{empty[0]} is an empty list")
    if fixed := axes.keys() & {"name", "kind"}:
        raise ValueError(f"{min(fixed)} cannot be a list")
    if prod(map(len, axes.values())) > MAX_CELLS:
        raise ValueError(f"the lists make more than {MAX_CELLS} cells")
    for places in product(*(range(len(choices)) for choices in axes.values())):
        cell, labels = values | {"policy": dict(policy)}, []
        for (key, choices), place in zip(axes.items(), places, strict=True):
            choice = choices[place]
            (cell["policy"] if key in policy else cell)[key] = choice
            value = f"#{place + 1}" if isinstance(choice, dict) else spell(choice)
            labels.append(f"{_SHORT_KEYS.get(key, key.removesuffix('_tokens'))}={value}")
        if labels:
            cell["name"] = f"{values['name']}/{','.join(labels)}"
        yield cell


def parse_cells(values: object, source: str = "cell") -> list[Cell]:
    """The cells that one `[[cells]]` table stands for."""
    try:
        cell = table(values)
        if "name" in cell:
            source = f"cell {cell['name']!r}"
        if "kind" not in cell:
            raise ValueError(f"needs a kind; choose from {', '.join(KINDS)}")
        kind = cell["kind"] = str(plain_word(cell["kind"]))
        if kind not in KINDS:
            raise ValueError(unknown("kind", kind, KINDS))
        cell.setdefault("name", kind)
        return [KINDS[kind].parse(variant, source) for variant in _expand(cell)]
    except ValueError as error:
        raise BadInput(f"{source}: {error}") from None
