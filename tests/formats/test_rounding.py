import pytest
import torch

from vllm_plugin_lowbit.formats.rounding import round_to_nearest


@pytest.mark.parametrize(("scheme", "most"), [("int8", 0.008), ("int4", 0.08), ("fp8", 0.03)])
@pytest.mark.parametrize("magnitude", [1e-20, 1, 1e15])
def test_error_is_that_of_rounding_at_any_magnitude(scheme, most, magnitude):
    weight = (torch.randn(1500, 200) * magnitude).bfloat16()
    error = round_to_nearest(weight, scheme).dequantize().double() - weight.double()
    assert error.norm() / weight.double().norm() < most


@pytest.mark.parametrize("scheme", ["int8", "int4", "fp8"])
def test_zeros_and_rows_of_one_sign(scheme):
    weight = torch.tensor([[0.0], [3.0], [-3.0]]).repeat(1, 40)
    torch.testing.assert_close(
        round_to_nearest(weight, scheme).dequantize(), weight, rtol=5e-3, atol=0
    )


def test_int4_spares_the_columns_that_stand_out_in_any_order_of_rows():
    weight = torch.randn(2048, 256, generator=torch.Generator().manual_seed(0))
    weight[:, ::32] /= 3
    weighed, alike = (round_to_nearest(weight, "int4", whole) for whole in (True, False))
    errors = [(each.dequantize() - weight)[:, ::32].norm() for each in (weighed, alike)]
    assert errors[0] < 0.85 * errors[1]
    assert torch.equal(round_to_nearest(weight.flip(0), "int4").codes.flip(0), weighed.codes)
