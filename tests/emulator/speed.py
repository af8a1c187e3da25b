"""The GPU benchmark on tiny shapes. It shows that the code runs; its figures mean nothing."""

import timeit

import torch

from benchmarks.gpu import contenders, speed
from tests.emulator.device import install

install()
speed.ROTATED_BYTES = 1
speed.SECONDS_A_PEER = 120
# cuBLAS stands in for a peer that is found.
peers = {"Marlin": contenders.marlin, "stand-in": contenders.cublas_bf16}
suites = {
    name: suite._replace(shapes=[(128, 256)], peers={}) for name, suite in speed.SUITES.items()
}
suites["int4 g128"].peers.update(peers)
speed.main(
    speed.Setup(torch.device("cpu"), suites, (1, 5), lambda run: timeit.timeit(run, number=1))
)
