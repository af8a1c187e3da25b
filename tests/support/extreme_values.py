"""Values at and past every limit, for any field of the server's OpenAPI description."""

from tests.support.tiny_server import END, SECOND_END, VOCABULARY

INTEGERS = [-(2**63) - 1, -2, -1, 0, 1, 2, 21, 2**31 - 1, 2**31, 2**63 - 1, 2**63, 2**70]
FLOATS = [-1e39, -2.0, 0.0, 1e-46, 1e-30, 0.5, 2.0, 1e16, 3e38, 1e39, float("inf"), float("nan")]
STRINGS = ["", " ", "a", "\0", "\ud800", "é" * 2000]
TOKEN_LISTS = [
    *([token] for token in (-1, END, SECOND_END, VOCABULARY - 1, VOCABULARY, 2**31, 2**70)),
    *(list(range(4, 4 + count)) for count in (0, 126, 127, 128, 129, 256, 257, 1024, 1025)),
]
SCHEMAS = [
    {},
    {"type": "boolean"},
    {"type": 7},
    {"$ref": "#"},
    {"$ref": "#/absent"},
    {"anyOf": [{"$ref": "#"}]},
    {"enum": []},
    {"const": "\ud800"},
    {"type": "integer", "minimum": 2**70, "maximum": 0},
    {"type": "string", "pattern": "("},
]


def extreme_values(schema, definitions, depth=0):
    def of(part):
        return extreme_values(part, definitions, depth + 1)

    if depth > 7:
        return []
    if "$ref" in schema:
        return of(definitions[schema["$ref"].rpartition("/")[2]])
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        return [value for choice in choices for value in of(choice)]
    if "const" in schema:
        return [schema["const"]]
    if "enum" in schema:
        return schema["enum"]
    match schema.get("type"):
        case "array" if "items" not in schema:
            return [[], [-1, 2**70]]
        case "array" if schema["items"].get("type") == "integer":
            return TOKEN_LISTS
        case "array":
            return [[], *([item] for item in of(schema["items"]))]
        case "object" if "properties" in schema:
            return _objects({key: of(part) for key, part in schema["properties"].items()}, schema)
        case "object" if schema.get("additionalProperties") == {"type": "number"}:
            biases = [dict.fromkeys(map(str, tokens), 100) for tokens in TOKEN_LISTS]
            return [*biases, {"a": 1}, *({"5": value} for value in FLOATS)]
        case "object":
            return SCHEMAS
        case kind:
            plain = {"integer": INTEGERS, "number": FLOATS, "string": STRINGS}
            return (plain | {"boolean": [True, False]}).get(kind, [None])


def _objects(values, schema):
    """Varies one key at a time, beside plain values of the keys that must be there."""
    required = [key for key in schema.get("required", ()) if values[key]]
    base = {key: "a" if "a" in values[key] else values[key][0] for key in required}
    return [base | {key: value} for key in values for value in values[key] if value is not None]
