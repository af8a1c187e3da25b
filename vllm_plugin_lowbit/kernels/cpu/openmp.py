"""Keeps torch's threads from spinning on the cores that ours need."""

import functools
import threading

import torch


@functools.cache
def shorten_spinning() -> None:
    """After each of torch's operations, OpenMP's threads spin for milliseconds.

    `OMP_WAIT_POLICY` is read only as torch is imported. But libgomp also spins briefly once it has
    more threads than there are cores, so this starts a second team of them, which sleeps for good.
    """

    def park() -> None:
        torch.ones(1 << 20, device="cpu")
        threading.Event().wait()

    threading.Thread(target=park, name="lowbit-parked", daemon=True).start()
