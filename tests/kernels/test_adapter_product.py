import pytest
import torch

import vllm_plugin_lowbit.kernels.cpu.backend  # noqa: F401


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("rows", "columns"), [(1, 203), (16, 64), (37, 1), (37, 4), (37, 8)])
def test_each_token_meets_its_own_adapter_or_none(dtype, rows, columns):
    x, stacked = torch.randn(5, columns).to(dtype), torch.randn(3, 1, rows, columns).to(dtype)
    slots = torch.tensor([2, 0, -1, 1, 2])
    expected = (stacked[slots, 0].double() @ x.double()[..., None])[..., 0] * (slots >= 0)[:, None]
    result = torch.ops.lowbit.adapter_product(x, stacked, slots)
    torch.testing.assert_close(result, expected.float(), rtol=1e-5, atol=2e-5)
