"""Stops validating a large request at the first faulty item of each list.

pydantic goes on, and each faulty message gives a dozen errors: 6 MB of them take over 16 GB.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

from pydantic import TypeAdapter
from pydantic_core import SchemaValidator

from vllm_plugin_lowbit.serving.server.body_limit import has_many_values

COLLECTIONS = ("list", "tuple", "set", "dict")


def validate_python(stock: Callable, self: TypeAdapter, *args: Any, **kwargs: Any) -> Any:
    adapter = _impatient_twin(self) if has_many_values.get() else self
    return stock(adapter, *args, **kwargs)


@functools.lru_cache
def _impatient_twin(adapter: TypeAdapter) -> TypeAdapter:
    twin = copy.copy(adapter)
    twin.validator = SchemaValidator(_failing_fast(adapter.core_schema), _use_prebuilt=False)
    return twin


def _failing_fast(schema: Any) -> Any:
    if type(schema) in (list, tuple):
        return type(schema)(map(_failing_fast, schema))
    if type(schema) is not dict:
        return schema
    parts = {key: part if key == "default" else _failing_fast(part) for key, part in schema.items()}
    return parts | {"fail_fast": True} if schema.get("type") in COLLECTIONS else parts
