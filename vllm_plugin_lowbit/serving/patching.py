"""How a file in `patches/` replaces one of vLLM's functions."""

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple


class Patch(NamedTuple):
    owner: object
    where: Callable[[Any], bool] | None
    function: Callable

    @functools.cache  # noqa: B019  (A patch lasts as long as its process.)
    def install(self) -> None:
        name, where, function = self.function.__name__, self.where, self.function
        found = inspect.getattr_static(self.owner, name)
        stock = getattr(found, "__func__", found)

        @functools.wraps(stock)  # The engine decodes a call's arguments by its annotations.
        def patched(*args: Any, **kwargs: Any) -> Any:
            if where is None or where(args[0]):
                return function(stock, *args, **kwargs)
            return stock(*args, **kwargs)

        setattr(self.owner, name, classmethod(patched) if type(found) is classmethod else patched)


def patch(owner: object, where: Callable[[Any], bool] | None = None) -> Callable[[Callable], Patch]:
    """Declares that a function takes the place of `owner`'s of that name, which it is given first.

    `where` sees `self`. If it says no, vLLM's own method runs.
    """
    return functools.partial(Patch, owner, where)


def install(*files: str) -> None:
    """Imports them only now, since each imports a part of vLLM that other processes never need."""
    for file in files:
        for each in vars(importlib.import_module(f"{__package__}.patches.{file}")).values():
            if isinstance(each, Patch):
                each.install()
