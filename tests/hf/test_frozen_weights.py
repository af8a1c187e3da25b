"""A write to a packed weight is refused, never lost. Only resizing the vocabulary unpacks one."""

import copy
import operator

import pytest
import torch

from tests.support.adapters import with_adapter
from tests.support.gguf_families import FAMILIES
from tests.support.gguf_files import write_gguf
from vllm_plugin_lowbit import QuantizedWeight, hf

WRITES = {
    "a method": lambda w: w.add_(1),
    "an operator": lambda w: operator.imul(w, 2),
    "an item": lambda w: operator.setitem(w, (0, 1), 5),
    "its data": lambda w: w.data.copy_(torch.ones(8, 32)),
    "new data": lambda w: setattr(w, "data", torch.ones(9, 32)),
    "a row": lambda w: w[3].zero_(),
    "some rows": lambda w: w.data[2:4].zero_(),
    "a view of a view": lambda w: w.detach().T[1:].data.mul_(2),
    "a chunk": lambda w: w.chunk(2)[1].neg_(),
    "out": lambda w: torch.add(torch.ones(8, 32), 1, out=w),
    "a flag": lambda w: torch.nn.functional.relu(w, inplace=True),
    "an initializer": lambda w: torch.nn.init.kaiming_uniform_(w),
    "a list": lambda w: torch._foreach_add_([w], 1),
    "numpy": lambda w: operator.setitem(w.numpy(), 0, 1),
    "unfreezing": lambda w: w.requires_grad_(),
    "unfreezing by attribute": lambda w: setattr(w, "requires_grad", True),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_is_refused(write, mode):
    values = torch.randn(8, 32)
    weight = hf.PackedLinear(QuantizedWeight(values)).weight
    with mode(), pytest.raises((RuntimeError, ValueError), match=r"cannot be changed|read-only"):
        WRITES[write](weight)
    assert torch.equal(weight, values)


def test_copies_and_products_are_ordinary_tensors():
    values, x = torch.randn(8, 32), torch.randn(3, 32, requires_grad=True)
    layer = hf.PackedLinear(QuantizedWeight(values))
    with pytest.raises(RuntimeError, match="cannot be changed"):
        layer.weight = torch.nn.Parameter(values)
    assert torch.equal(layer.weight.clone().add_(1), values + 1)
    assert torch.equal(torch.zeros(8, 32).add_(layer.weight.requires_grad_(False)), values)
    assert torch.equal(copy.deepcopy(layer.weight.detach()), values)
    product = x @ layer.weight[:4].T
    product.mul_(2).sum().backward()
    assert type(product) is type(x.grad) is torch.Tensor
    torch.testing.assert_close(x.grad[0], 2 * values[:4].sum(0))


@pytest.mark.parametrize("family", [("llama", {}), FAMILIES["gemma3"]], ids=["apart", "tied"])
def test_resizing_the_vocabulary_keeps_the_old_tokens_and_trains_the_new(tmp_path, family):
    file, tokens = tmp_path / "model.gguf", torch.randint(190, (1, 9))
    write_gguf(file, family[0], **family[1])
    for size in (200, 190, 208):
        model = hf.load_model(file, activations="float")
        before = model(tokens).logits
        model.resize_token_embeddings(size)
        after = model(tokens).logits
        assert after.shape[-1] == model.get_input_embeddings().num_embeddings == size
        torch.testing.assert_close(after[..., :190], before[..., :190], rtol=1e-3, atol=1e-3)
    model, tokens = with_adapter(model, modules_to_save=["embed_tokens"]), torch.tensor([[205, 3]])
    model.train()(tokens, labels=tokens).loss.backward()
    assert model.get_input_embeddings().weight.grad[205].any()
