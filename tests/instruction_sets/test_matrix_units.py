"""AMX on tile_model.cpp and i8mm under qemu, against the vector kernels of the same program."""

from functools import partial
from pathlib import Path
from subprocess import CalledProcessError

import pytest
import torch

from tests.instruction_sets.arguments import assert_same_product, rows, weight_arguments
from tests.support.experts import routes
from tests.support.weights import SCHEMES, integers
from vllm_plugin_lowbit import kernels

pytestmark = pytest.mark.slow
ROUNDING_SCHEMES = [name for name, make in SCHEMES.items() if make(1, 32).bits]
# Such a processor runs the instructions itself, and the model is not used.
HAS_AMX = "amx_int8" in Path("/proc/cpuinfo").read_text()


def on(*programs):
    return pytest.mark.parametrize("run_kernel", programs, indirect=True, scope="module")


@on("avx512_vnni", "neon_i8mm")
@pytest.mark.parametrize("scheme", ROUNDING_SCHEMES)
def test_a_product_has_the_bits_of_the_vector_kernels(run_kernel, scheme):
    """The tokens leave a short tile, and the second slab has an odd number of groups."""
    weight, x = SCHEMES[scheme](21, 384), torch.randn(35, 384)
    x[::2, 77] = 40  # An outlier.
    with_unit = assert_same_product(partial(run_kernel, "matrix_unit"), weight, x)
    assert torch.equal(with_unit, assert_same_product(run_kernel, weight, x))


@on("avx512_vnni", "neon_i8mm")
def test_experts_on_several_threads(run_kernel):
    x, (weights, ids), listed = torch.randn(70, 64), routes(70, 3, 2), []
    for number in range(3):
        for shape in [(96, 64), (96, 64), (64, 96)]:
            listed += weight_arguments(kernels.pack(integers(*shape)))
        listed.append((weights * (ids == number)).sum(1))
    with_unit, without = torch.zeros(70, 64), torch.ones(70, 64)
    run_kernel("matrix_unit", "experts", *rows(x), *rows(with_unit), 70, 64, *listed)
    run_kernel("experts", *rows(x), *rows(without), 70, 64, *listed)
    assert torch.equal(with_unit, without)


@on("neon_dot")
def test_i8mm_is_really_used_when_forced_and_never_chosen_without_it(run_kernel):
    with pytest.raises(CalledProcessError, match="SIGILL"):
        assert_same_product(partial(run_kernel, "matrix_unit"), integers(8, 64), torch.ones(32, 64))
    groups = torch.ones(1, dtype=torch.int32)
    run_kernel("choice", groups)
    assert groups == 0


@on("avx512_vnni")
@pytest.mark.parametrize("is_broken", [0, 1])
def test_the_race_notices_wrong_bits(run_kernel, is_broken):
    has_same_bits = torch.tensor([-1], dtype=torch.int32)
    run_kernel("matrix_unit", "race", is_broken, has_same_bits)
    assert has_same_bits == (HAS_AMX or not is_broken)


@on("avx512_vnni")
def test_the_model_refuses_what_the_hardware_does(run_kernel, capfd):
    run_kernel("matrix_unit", "misuse", 0)
    for number, rule in enumerate(["too large", "do not match", "not configured"], 1):
        with pytest.raises(CalledProcessError):
            run_kernel("matrix_unit", "misuse", number)
        assert HAS_AMX or rule in capfd.readouterr().err
