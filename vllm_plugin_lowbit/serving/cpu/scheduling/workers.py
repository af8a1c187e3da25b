"""Lets our scheduler call the workers, which only the engine knows."""

from collections.abc import Callable
from typing import Any

from vllm.v1.engine.core import EngineCore


def start_engine(stock: Callable, self: EngineCore, *args: Any, **kwargs: Any) -> None:
    stock(self, *args, **kwargs)
    if meet_workers := getattr(self.scheduler, "meet_workers", None):
        meet_workers(self.model_executor.collective_rpc)
