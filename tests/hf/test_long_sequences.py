"""What saves memory in training changes neither the loss nor a gradient."""

import copy

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from tests.support.adapters import with_adapter
from tests.support.models import AWQ, write_model
from vllm_plugin_lowbit import hf
from vllm_plugin_lowbit.hf import chunked_loss

VOCABULARY, CHUNK = 211, 7
FAMILIES = {
    "llama": {},
    "gemma2": {"final_logit_softcapping": 2.0},
    "granite": {"logits_scaling": 3.0},
}


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(chunked_loss, "LOGITS_AT_ONCE", CHUNK * VOCABULARY)


@pytest.fixture
def batch():
    ids = torch.randint(3, VOCABULARY, (2, 20))
    return {"input_ids": ids, "labels": ids.masked_fill(torch.rand(2, 20) < 0.3, -100)}


def ours_and_stock(folder, family="llama", **adapter):
    write_model(folder, family, vocab_size=VOCABULARY, **FAMILIES[family])
    stock = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    models = [with_adapter(each, **adapter) for each in (hf.load_model(folder), stock)]
    models[0].load_state_dict(models[1].state_dict())
    return models


def trained(model):
    return [each for each in model.parameters() if each.requires_grad]


def assert_same_gradients(models, loss_of):
    losses = [loss_of(model) for model in models]
    gradients = [
        torch.autograd.grad(*pair) for pair in zip(losses, map(trained, models), strict=True)
    ]
    torch.testing.assert_close(*losses)
    for ours, theirs in zip(*gradients, strict=True):
        assert (ours - theirs).norm() < 1e-4 * theirs.norm()


class MostLogits(TorchDispatchMode):
    tokens = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if type(result) is torch.Tensor and result.shape[-1:] == (VOCABULARY,) and not func.is_view:
            self.tokens = max(self.tokens, result.numel() // VOCABULARY)
        return result


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("extra", [{}, {"num_items_in_batch": torch.tensor(50)}])
def test_the_loss_is_taken_in_chunks(tmp_path, batch, family, extra):
    models = ours_and_stock(tmp_path, family)
    assert_same_gradients(models, lambda model: 3 * model(**batch, **extra).loss)
    with MostLogits() as most:
        models[0](**batch, **extra).loss.backward()
    assert most.tokens == CHUNK


class Doubling(torch.autograd.Function):
    forward = backward = staticmethod(lambda ctx, values: values + values)


def with_a_second_derivative(model, batch):
    slopes = torch.autograd.grad(model(**batch).loss, trained(model), create_graph=True)
    return sum(slope.square().sum() for slope in slopes)


USES = {
    "read": lambda model, batch: (out := model(**batch)).loss + out.logits[:, 3].square().mean(),
    "another function": lambda model, batch: Doubling.apply(model(**batch).logits).square().mean(),
    "second derivative": with_a_second_derivative,
}


@pytest.mark.parametrize("use", USES)
def test_the_logits_are_still_there(tmp_path, batch, use):
    models = ours_and_stock(tmp_path, "gemma2")
    for model in models:
        model.set_attn_implementation("eager")
    assert_same_gradients(models, lambda model: USES[use](model, batch))


@pytest.mark.filterwarnings("ignore:.*(tie|embedding)")
@pytest.mark.parametrize(
    "adapter", [{"target_modules": ["lm_head", "up_proj"]}, {"modules_to_save": ["lm_head"]}]
)
def test_a_head_that_is_trained(tmp_path, batch, adapter):
    assert_same_gradients(ours_and_stock(tmp_path, **adapter), lambda model: model(**batch).loss)


def test_evaluation_autocast_and_a_copy(tmp_path, batch):
    ours, stock = ours_and_stock(tmp_path)
    with torch.inference_mode():
        outputs = copy.deepcopy(ours)(**batch), stock(**batch)
        assert outputs[0].loss == pytest.approx(float(outputs[1].loss), rel=1e-5)
        assert torch.equal(outputs[0].logits, outputs[1].logits)
    with torch.autocast("cpu"):
        outputs = ours(**batch), stock(**batch)
    torch.testing.assert_close(outputs[0].loss, outputs[1].loss, rtol=1e-3, atol=0)
    assert torch.equal(outputs[0].logits, outputs[1].logits)


def test_an_mlp_keeps_only_its_gate_and_its_other_projection(tmp_path, batch):
    write_model(tmp_path, format_=AWQ, vocab_size=VOCABULARY)
    model, storages = with_adapter(hf.load_model(tmp_path)), []

    class Wide(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if (
                torch.is_tensor(result)
                and result.shape[-1:] == (192,)
                and result.numel() == 40 * 192
            ):
                storages.append(StorageWeakRef(result.untyped_storage()))
            return result

    with Wide():
        loss = model(**batch).loss
    assert len({each.cdata for each in storages if not each.expired()}) == 2 * 2
    assert loss.requires_grad
