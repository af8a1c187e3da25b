"""The thread pool, and the choice of instruction set."""

import multiprocessing
import os
import platform
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support.weights import integers
from vllm_plugin_lowbit import kernels
from vllm_plugin_lowbit.kernels.cpu.library import choose_instruction_set, native

PROBE = """
import sys, torch
from tests.support.attention import make_batch
from tests.support.weights import SCHEMES
from vllm_plugin_lowbit import formats, kernels
from vllm_plugin_lowbit.kernels.cpu.library import describe

for make in SCHEMES.values():
    weight, x = make(20, 64), torch.ones(9, 64)
    out = kernels.linear(x, kernels.pack(weight))
    assert (out - weight.dequantize().sum(1)).abs().max() < 1e-2
assert make_batch([20]).run([(0, 20)], scale=0.1).isfinite().all()
assert "vllm" not in sys.modules
print(describe())
"""


def probe(*launcher, **environment):
    command = [*launcher, sys.executable, "-c", PROBE]
    return subprocess.check_output(command, env=os.environ | environment, text=True).strip()


@pytest.mark.slow
def test_a_cpu_without_avx2_takes_the_generic_path():
    if platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"):
        pytest.skip("needs qemu-x86_64 (the qemu-user package) to emulate an old processor")
    # NumPy must not be told to use this machine's own instructions.
    described = probe("qemu-x86_64", "-cpu", "Nehalem", OPENBLAS_CORETYPE="Nehalem")
    assert described.startswith("generic,")


def test_the_affinity_mask_and_lowbit_isa_are_obeyed():
    core = str(max(os.sched_getaffinity(0)))
    assert probe("taskset", "-c", core, LOWBIT_ISA="generic") == "generic, 1 thread"


def test_lowbit_isa_is_a_cap():
    assert probe(LOWBIT_ISA="avx512_vnni").startswith(f"{native.supported_isas()[-1]},")
    with pytest.raises(ValueError, match=r"'sse9'. Choose one of: generic, .*avx2"):
        choose_instruction_set("sse9")


def test_a_matrix_unit_that_the_system_withholds_is_not_tried():
    native.use_matrix_unit_where_it_wins()
    assert native.matrix_unit_groups() == 0 or native.matrix_unit_name()


def test_callers_on_several_threads_share_the_pool(set_threads):
    set_threads(4)
    packed, inputs = kernels.pack(integers(512, 64)), torch.randn(400, 2, 64)
    with ThreadPoolExecutor(4) as callers:
        outputs = list(callers.map(lambda x: kernels.linear(x, packed), inputs))
    assert torch.equal(torch.stack(outputs), kernels.linear(inputs, packed))


def test_the_pool_works_after_a_fork(set_threads):
    set_threads(3)
    packed, x = kernels.pack(integers(512, 64)), torch.randn(2, 64)
    expected = kernels.linear(x, packed)

    def child():
        sys.exit(not torch.equal(kernels.linear(x, packed), expected))

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0


OUT_OF_MEMORY = """
import resource, psutil, torch
from vllm_plugin_lowbit.kernels.cpu.library import native

torch.set_num_threads(1)
native.set_thread_count(2)
logits, p = torch.zeros(2, 1 << 25), torch.full((2,), 0.5)
torch.ops.lowbit.keep_top_(logits[:, :9], None, p)
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (1 << 24), -1))
try:
    torch.ops.lowbit.keep_top_(logits, None, p)
except (MemoryError, RuntimeError) as error:
    print(error)
torch.ops.lowbit.keep_top_(logits[:, 9:19], None, p)
print(int(logits[:, 9:19].isfinite().sum()))
"""


def test_a_task_that_runs_out_of_memory_raises_and_the_pool_lives_on():
    lines = subprocess.check_output([sys.executable, "-c", OUT_OF_MEMORY], text=True).split()
    assert lines == ["std::bad_alloc", "10"]
