"""A table gives every object all the keys that any row has, and fills them with nulls."""

from typing import Any

MAY_BE_NULL = ("default", "const")  # In a schema.


def without_nulls(value: Any) -> Any:
    """For tools and settings. If only a schema's defaults are null, they are meant."""
    return _stripped(value, ()) if _stripped(value, MAY_BE_NULL) != value else value


def without_unset_arguments(value: Any, schema: Any) -> Any:
    """A null stays only where the tool's schema allows one."""
    schema = schema if isinstance(schema, dict) else {}
    if isinstance(value, list):
        return [without_unset_arguments(item, schema.get("items")) for item in value]
    if not isinstance(value, dict):
        return value
    fields = schema.get("properties") or {}
    return {
        key: without_unset_arguments(item, fields.get(key))
        for key, item in value.items()
        if item is not None or _allows_null(fields.get(key))
    }


def _allows_null(schema: Any) -> bool:
    if not isinstance(schema, dict):
        return False
    choices = [*schema.get("anyOf", ()), *schema.get("oneOf", ())]
    return (
        "null" in schema.get("type", ())
        or schema.get("nullable")
        or any(map(_allows_null, choices))
    )


def _stripped(value: Any, kept: tuple[str, ...]) -> Any:
    if isinstance(value, list):
        return [_stripped(item, kept) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: _stripped(item, kept) for key, item in value.items() if item is not None or key in kept
    }
