"""The GPU benchmark on tiny shapes. It shows that the code runs; its figures mean nothing."""

import timeit

import torch

from benchmarks.gpu import speed
from tests.emulator.device import install

install()
speed.ROTATED_BYTES = 1
suites = [suite._replace(shapes=[(128, 256)]) for suite in speed.SUITES]
speed.report(torch.device("cpu"), suites, (1, 5), lambda run: timeit.timeit(run, number=1))
