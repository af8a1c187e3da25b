import pytest
import torch

from vllm_plugin_lowbit.formats.rounding import round_to_nearest


@pytest.mark.parametrize(("scheme", "most"), [("int8", 0.008), ("int4", 0.09), ("fp8", 0.03)])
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
