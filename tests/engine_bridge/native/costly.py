"""Constraints that crash or exhaust llguidance, for tests and the benchmark of isolation."""


def chained(count, link):
    defs = {f"d{n}": link({"$ref": f"#/$defs/d{n + 1}"}) for n in range(count)}
    return {"json": {"$defs": defs | {f"d{count}": {"type": "null"}}, "$ref": "#/$defs/d0"}}


def wide(count: int) -> dict[str, object]:
    return {"json": {"type": "object", "properties": {f"p{n}": {} for n in range(count)}}}


def rules(count: int, link: str) -> dict[str, str]:
    chain = "".join(link.format(n, n + 1) + "\n" for n in range(count))
    return {"grammar": f'start: {link[0]}0\n{chain}{link[0]}{count}: "a"'}


CRASHING = {
    "references": chained(6000, lambda ref: ref),
    "arrays": chained(4000, lambda ref: {"type": "array", "items": ref}),
    "allOf": chained(6000, lambda ref: {"allOf": [ref]}),
    "rules": rules(30_000, "r{}: r{}"),
    "terminals": rules(30_000, "T{}: T{}"),
}
AMBIGUOUS = {"grammar": "start: s\ns: s s | /[a-z ]/"}
