"""Rewrites a JSON schema, in place, into one that llguidance enforces and a model can finish.

Whatever matches the new schema matches the client's, except where it asked for leniency.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote

Node = dict[str, Any]

_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_BRANCHES = ("allOf", "anyOf", "oneOf")
_OTHER_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", *_BRANCHES)
_ANNOTATIONS = ("description", "title", "examples", "default", "$comment")
_MORE_KEYS = ("additionalProperties", "patternProperties", "propertyNames", "minProperties")
_CONDITIONS = ("then", "else", "dependentSchemas", "dependencies")
_IN_PLACE = ("$ref", *_BRANCHES, *_CONDITIONS)  # these apply other schemas to the same value
_MAY_ADD_KEYS = (*_MORE_KEYS, *_CONDITIONS, "unevaluatedProperties", "enum", "const")
_SHAPES = ("properties", "required", "items", "prefixItems", *_MORE_KEYS)
# The values with which these keywords rule nothing out.
_NO_EFFECT: dict[str, tuple[object, ...]] = {
    "uniqueItems": (False,),
    "dependentRequired": ({},),
    "dependentSchemas": ({},),
    "dependencies": ({},),
    "unevaluatedItems": (True, {}),
    "propertyNames": (True,),
}
_FORMATS = (
    *("date-time", "time", "date", "duration", "email"),
    *("hostname", "ipv4", "ipv6", "uuid", "uri"),
)
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-%s[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
# The negative look-aheads of pydantic's Decimal and zod's email, as patterns that must match.
_NEGATIONS = {
    r"(?!^[-+.]*$)": r"[^-+.]",
    r"(?!\.)": r"^([^.]|$)",
    r"(?!.*\.\.)": r"^\.?([^.]+\.?)*$",
}
_ZOD_DURATION = (
    r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?"
    r"(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$"
)
_PATTERN_PIECE = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|.", re.DOTALL)
_LARGEST_BOUND = 2**53 - 1


def restate(root: Node, enforceable: Callable[[Node], bool] | None = None) -> None:
    """Say in llguidance's keywords what the schema says in others. Given `enforceable`, also
    drop the keywords that fail it, of those that llguidance's own leniency does not."""
    for node in _within(root):
        for key in _ANNOTATIONS:
            node.pop(key, None)
        for key in node.keys() & _NO_EFFECT:
            if node[key] in _NO_EFFECT[key]:
                del node[key]
        if node.get("not") in ({}, True):  # zod's never
            del node["not"]
            _also(node, False)
        if "unevaluatedProperties" in node and node.keys().isdisjoint(_IN_PLACE):
            node.setdefault("additionalProperties", node.pop("unevaluatedProperties"))
        _restate_names(node, root)
        _restate_format(node)
        _restate_look_aheads(node)
        _narrow_bounds(node)
        if enforceable:
            _drop_unenforceable(node, enforceable)


def close_objects(root: Node) -> bool:
    """Allow an object only the keys that it lists, unless it says that there may be more. A model
    would otherwise invent keys without end. Returns whether anything changed."""
    nodes = list(_within(root))
    if any("$ref" in node and _target(node, root) is None for node in nodes):
        return False
    # A part of an intersection must allow the keys of the other parts.
    parts = [part for node in filter(_intersects, nodes) for part in _applied(node, root)]
    shared = {id(node) for node in _reached(parts, lambda node: _applied(node, root))}
    changed = False
    for node in nodes:
        if id(node) in shared or not ("properties" in node or _intersects(node)):
            continue
        if keys := _listed_keys(node, root):
            node["properties"] = dict.fromkeys(keys, True) | node.get("properties", {})
            node["additionalProperties"], changed = False, True
    return changed


def _listed_keys(node: Node, root: Node) -> list[str]:
    """The keys that an object and its branches list. Empty if it may have others."""
    keys: list[str] = []
    required: list[object] = []
    for part in _reached([node], lambda each: _branches(each, root)):
        listed, needed = part.get("properties", {}), part.get("required", [])
        if part.keys() & _MAY_ADD_KEYS:
            return []
        if not (isinstance(listed, dict) and isinstance(needed, list)):
            return []
        keys += listed
        required += needed
    return keys if set(map(str, required)) <= set(keys) else []


def _intersects(node: Node) -> bool:
    all_of = len(_nodes(node.get("allOf")))
    return all_of + len(node.keys() & {"$ref", "anyOf", "oneOf"}) + bool(node.keys() & _SHAPES) > 1


def _nodes(value: object) -> list[Node]:
    values = value if isinstance(value, list) else [value]
    return [each for each in values if isinstance(each, dict)]


def _children(node: Node, named: tuple[str, ...] = _NAMED_SCHEMAS) -> list[Node]:
    groups = [list(node[key].values()) for key in named if isinstance(node.get(key), dict)]
    groups += [node[key] for key in _OTHER_SCHEMAS if key in node]
    return [child for group in groups for child in _nodes(group)]


def _applied(node: Node, root: Node) -> list[Node]:
    """The schemas that this one applies to its value or to that value's members."""
    return _children(node, ("properties", "patternProperties")) + _nodes(_target(node, root))


def _branches(node: Node, root: Node) -> list[Node]:
    """The schemas that this one applies to its value itself."""
    groups = [_target(node, root), *map(node.get, _BRANCHES)]
    return [branch for group in groups for branch in _nodes(group)]


def _within(root: Node) -> Iterator[Node]:
    return _reached([root], lambda node: _children(node) + _nodes(_target(node, root)))


def _reached(nodes: list[Node], following: Callable[[Node], list[Node]]) -> Iterator[Node]:
    """Each node once, breadth first. What follows a node is read after the caller has had it."""
    queue, seen = list(nodes), set()
    for node in queue:
        if id(node) not in seen:
            seen.add(id(node))
            yield node
            queue += following(node)


def _target(node: Node, root: Node) -> object:
    """What the node's `$ref` points to, if it is a JSON pointer into this schema."""
    if not isinstance(ref := node.get("$ref"), str) or ref.partition("/")[0] != "#":
        return None
    found: Any = root
    try:
        for part in ref.split("/")[1:]:
            key = unquote(part).replace("~1", "/").replace("~0", "~")
            found = found[int(key) if isinstance(found, list) else key]
    except (LookupError, TypeError, ValueError):
        return None
    return found


def _also(node: Node, schema: Node | bool) -> None:
    if isinstance(parts := node.setdefault("allOf", []), list):
        parts.append(schema)


def _restate_names(node: Node, root: Node) -> None:
    """`propertyNames`, as zod's records and pydantic's dicts have it."""
    if not isinstance(names := node.get("propertyNames"), dict):
        return
    if isinstance(target := _target(names, root), dict) and len(names) == 1:
        names = target
    rules = {key: value for key, value in names.items() if key not in _ANNOTATIONS}
    if rules.get("type") == "string":
        del rules["type"]
    if rules.get("format") == "uuid":
        del rules["format"]
        rules.setdefault("pattern", _UUID % "[1-8]")
    _restate_format(rules)
    if rules and node.keys() & {"properties", "patternProperties"}:
        return
    values = node.get("additionalProperties", True)
    if rules.keys() == {"const"}:
        rules = {"enum": [rules["const"]]}
    if rules.keys() == {"enum"} and isinstance(rules["enum"], list):
        node["properties"] = {key: values for key in rules["enum"] if isinstance(key, str)}
    elif rules.keys() == {"pattern"} and isinstance(rules["pattern"], str):
        node["patternProperties"] = {rules["pattern"]: values}
    elif rules and rules.keys() <= {"minLength", "maxLength"}:
        count = f"{rules.get('minLength', 0)},{rules.get('maxLength', '')}"
        node["patternProperties"] = {rf"^[\s\S]{{{count}}}$": values}
    elif rules:
        return
    del node["propertyNames"]
    if rules:
        node["additionalProperties"] = False


def _restate_format(node: Node) -> None:
    """JSON Schema takes an unknown format for an annotation."""
    if (node.get("format"), node.get("pattern")) == ("duration", _ZOD_DURATION):
        del node["pattern"]  # every duration matches it
    if isinstance(name := node.get("format"), str) and name not in _FORMATS:
        del node["format"]
        if re.fullmatch("uuid[1-8]", name):
            node.setdefault("pattern", _UUID % name[-1])


def _restate_look_aheads(node: Node) -> None:
    """A look-ahead at the start of a pattern is one more pattern that must match."""
    while isinstance(pattern := node.get("pattern"), str) and pattern.startswith(("^(?=", "^(?!")):
        depth = end = 0
        for piece in _PATTERN_PIECE.finditer(pattern, 1):
            depth += (piece[0] == "(") - (piece[0] == ")")
            if depth == 0 and piece[0] == "|":
                return
            if depth == 0 and not end:
                end = piece.end()
        group, rest = pattern[1:end], pattern[end:]
        other = f"^(?:{group[3:]}" if group.startswith("(?=") else _NEGATIONS.get(group)
        if not other or rest.startswith(("*", "?", "+", "{")):
            return
        node["pattern"] = f"^{rest}"
        _also(node, {"pattern": other})


def _narrow_bounds(node: Node) -> None:
    """llguidance cannot spell the whole range of an int64 or a float."""
    for sign, keys in ((-1, ("minimum", "exclusiveMinimum")), (1, ("maximum", "exclusiveMaximum"))):
        for key in keys:
            if isinstance(bound := node.get(key), int | float) and sign * bound >= 2**63 - 1:
                node[key] = sign * _LARGEST_BOUND


def _drop_unenforceable(node: Node, enforceable: Callable[[Node], bool]) -> None:
    for keys in (("pattern",), ("multipleOf",), ("minProperties", "maxProperties")):
        if given := {key: node[key] for key in keys if key in node}:
            if isinstance(listed := node.get("properties"), dict):
                given["properties"] = dict.fromkeys(listed, True)
                given["required"] = node.get("required", [])
            if not enforceable(given):
                for key in keys:
                    node.pop(key, None)
    patterns = node.get("patternProperties")
    if isinstance(patterns, dict) and not enforceable(
        {"patternProperties": dict.fromkeys(patterns, True)}
    ):
        del node["patternProperties"]
        node["additionalProperties"] = {"anyOf": list(patterns.values())}
