"""JSON schemas of many kinds, for tests and the benchmark of structured output."""


def record(**properties):
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


def array(items, least=0, most=3):
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


SHORT = {"type": "string", "maxLength": 12}
AGE = {"type": "integer", "minimum": 0, "maximum": 120}
SCHEMAS = [
    record(name={"type": "string"}, age=AGE),
    record(city=SHORT, population={"type": "integer"}, capital={"type": "boolean"}),
    record(mood={"enum": ["glad", "sad", "über", 3, None]}, version={"const": [1, "a"]}),
    array(record(item=SHORT, price={"type": "number", "exclusiveMinimum": 0, "maximum": 99}), 1),
    record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}),
    record(day={"type": "string", "format": "date"}, host={"type": "string", "format": "ipv4"}),
    record(value={"anyOf": [AGE, {"type": "null"}, array(SHORT)]}),
    record(label=SHORT, children=array({"$ref": "#"}, 0, 1)),
    {"$defs": {"point": record(x=AGE, y=AGE)}} | record(path=array({"$ref": "#/$defs/point"}, 2)),
    {"type": "array", "prefixItems": [SHORT, AGE], "items": False, "minItems": 2},
    {"type": "object", "properties": {"note": SHORT}, "additionalProperties": AGE},
    {"oneOf": [record(kind={"const": "cat"}, lives=AGE), record(kind={"const": "dog"})]},
    {"type": "integer", "minimum": -500, "maximum": 500, "multipleOf": 7},
    {"type": "object"},
]
