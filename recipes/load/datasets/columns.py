"""What a trace's column holds, going by its name, and the refusal of any that is in doubt."""

import re
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise

from recipes.load.datasets.text import plain_name

_UNIT = r"(?:in)?(?P<unit>s|secs?|seconds|ms|milliseconds|us|ns|min)?"
_TOKENS = r"(?:tokens?|toks|len|length)(?:count|total)?"
_NESTED = r"(?:.*usage(?:object|metadata)?)?"
_COUNTED = _NESTED + r"(?:num|n|total)?"
_CLOCK = rf"(?:time(?:stamp)?|ts|at)?(?:unix|utc)?{_UNIT}"
_VAGUE_TIME = rf"(?:time|ts|t){_UNIT}"  # which may as well be a duration

# The plain names of each field of a layout, best first.
_NAMES = {
    "time": (
        rf"(?:request)?(?:arriv(?:al|ed)|start(?:ed)?|received|sent|submit(?:ted)?){_CLOCK}",
        rf"(?:relative|request)?timestamp(?:start)?(?:unix|utc)?{_UNIT}",
        rf"(?:(?:request)?created|datetime){_CLOCK}",
        _VAGUE_TIME,
    ),
    "prompt": (
        rf"{_COUNTED}(?:prompt|input){_TOKENS}|tokens(?:in|prompt)|isl",
        rf"{_COUNTED}(?:context|prefill|request){_TOKENS}",
    ),
    "output": (
        rf"{_COUNTED}(?:output|completion){_TOKENS}|tokens(?:out|completion)|osl",
        rf"{_COUNTED}(?:generated|decode|response|candidates){_TOKENS}",
    ),
    "cached": (
        rf"{_COUNTED}(?:.*details)?(?:prompt|input)?(?:cached|cacheread|cachehit|prefix)"
        rf"(?:input|prompt|content)?{_TOKENS}",
    ),
    "max_tokens": (r"maxtokens", r"max(?:completion|output|new)tokens"),
    "cache_writes": (rf"{_NESTED}cache(?:creation|write)(?:input)?{_TOKENS}",),
    "session": (r"(?:session|conversation|conv|thread)id|session",),
    "user": (r"tenant(?:id)?", r"user(?:id|name)?", r"enduser(?:id)?"),
    "turn": (r"(?:round|turn)(?:idx|index|id|number)?",),
    "pause": (rf"(?:delay|think|pause|(?:tool)?waitbefore)(?:time)?{_UNIT}",),
    "pause_after": (rf"(?:toolwait(?:after)?|(?:wait|delay|pause|think)after)(?:time)?{_UNIT}",),
}
_PATTERNS = {field: [re.compile(name) for name in names] for field, names in _NAMES.items()}
_UNIT_SUFFIX = re.compile(r"[\W_](s|secs?|seconds|ms|milliseconds|us|ns|min)\W*$|(?<=[a-z])(Ms)$")

_OF_TOKENS = re.compile(r"tok(?:en|s?$)|len(?:gth)?$|prefix|cached|context|history")
# Counts that are no further part of a prompt, and figures that are no counts.
_BESIDE_THE_LOAD = re.compile(
    r"max|limit|per(?:s|min|tok)|rate|ratio|cost|price|time|latency|ms$|ids?$|reasoning|details"
    r"|ephemeral|miss|uncached|queue|window"
)
_OF_A_CLOCK = re.compile(
    r"time|date|stamp|epoch|clock|offset|arriv|begin|start|^when|^sec|^[mun]s$"
)
_OF_A_DURATION = re.compile(r"latency|duration|elapsed|response|token|total|process|queue|timeout")
_OF_A_PAUSE = re.compile(
    r"^(?!.*(?:queue|token)).*(?:wait|think|pause|delay|idle|gap|sleep|tool(?:.*(?:time|latency|duration)|ms$))"
)
_MOMENT = re.compile(r".{6,24}\d:\d\d.{0,24}|1\d{9}(?:\d{3}){0,3}(?:\.\d*)?")

Samples = Mapping[str, Sequence[object]]  # the first values of each column, less the empty ones


def column_for(field: str, cells: Collection[str]) -> str | None:
    """The header's cell that is best known to hold this field of a layout."""
    patterns = _PATTERNS[field]
    return next((c.strip() for p in patterns for c in cells if p.fullmatch(plain_name(c))), None)


def is_known(cell: str) -> bool:
    return any(column_for(field, [cell]) for field in _PATTERNS)


def unit_in(column: str) -> str | None:
    """The unit of time that ends a column's name, as in `timestamp_ms` or `Start (s)`."""
    if suffix := _UNIT_SUFFIX.search(column) or _UNIT_SUFFIX.search(column.lower()):
        return (suffix[1] or suffix[2]).lower()
    for pattern in (*_PATTERNS["time"], *_PATTERNS["pause"], *_PATTERNS["pause_after"]):
        if known := pattern.fullmatch(plain_name(column)):
            return known["unit"]
    return None


def check_clock(time: str | None, values: Sequence[object], unused: Samples) -> None:
    """Raise ValueError if the arrivals may be in an unused column, or `time` may be a duration."""
    if time and (not re.fullmatch(_VAGUE_TIME, plain_name(time)) or _are_moments(values)):
        return
    clocks = [name for name, held in unused.items() if _are_moments(held)]
    if time:
        if clocks or any(later < earlier for earlier, later in pairwise(_numbers(values))):
            raise ValueError(
                f"the column {time!r} may hold durations; name the one with the arrivals, as in "
                f'columns = {{time = "{[*clocks, time][0]}"}}, or give time = "" there for none'
            )
        return
    clocks += [
        name
        for name, held in unused.items()
        if held
        and (_OF_A_CLOCK.search(plain_name(name)) or column_for("pause", [name]))
        and not _OF_A_DURATION.search(plain_name(name))
    ]
    if clocks:
        raise ValueError(
            f"the column {clocks[0]!r:.60} seems to hold times; if they are the arrivals, give "
            f'columns = {{time = "{clocks[0]:.60}"}}, and if the file has none, time = ""'
        )


def check_pauses(unused: Samples) -> None:
    """Raise ValueError if an unused column may hold the pauses between a session's turns."""
    for name, held in unused.items():
        if _OF_A_PAUSE.search(plain_name(name)) and any(_numbers(held)):
            raise ValueError(
                f"the column {name!r:.60} seems to hold pauses; give columns = "
                f'{{pause = "{name:.60}"}} if each comes before its turn, pause_after if it '
                'follows the reply, or pause = "" to leave it out'
            )


def check_tokens(prompt: str, counted: Samples, unused: Samples) -> None:
    """Raise ValueError if an unused column may hold tokens that the `counted` ones leave out."""
    sums = [sum(_numbers(held)) for held in counted.values()]
    for name, held in unused.items():
        plain, tokens = plain_name(name), sum(_numbers(held))
        if not tokens or not _OF_TOKENS.search(plain) or _BESIDE_THE_LOAD.search(plain):
            continue
        is_total = "total" in plain or plain == "tokens"
        if tokens in sums or (is_total and tokens <= 1.1 * sum(sums)):
            continue
        raise ValueError(
            f"the column {name!r:.60} seems to hold tokens that would not be sent; give columns = "
            f'{{prompt = "{name:.60}"}} if it is the whole prompt, {{cached = "{name:.60}"}} if it '
            f'is the part sent before, or {{prompt = "{prompt}"}} to leave it out'
        )


def _are_moments(values: Sequence[object]) -> bool:
    return bool(values) and all(_MOMENT.fullmatch(str(value).strip()) for value in values)


def _numbers(values: Sequence[object]) -> list[float]:
    """The values that are numbers, with a comma taken for a mark of thousands or of decimals."""
    texts = (re.sub(r"[, '’](?=\d{3}\b)", "", str(value)).replace(",", ".") for value in values)
    return [
        float(text)
        for text in texts
        if re.fullmatch(r"\s*\d{1,20}(?:\.\d*)?(?:[eE]\+?\d\d?)?\s*", text)
    ]
