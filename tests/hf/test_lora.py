"""Adapters on packed layers, through stock PEFT."""

import copy

import gguf
import peft
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from tests.support.adapters import with_adapter
from tests.support.families import EXPERTS
from tests.support.gguf_files import write_gguf
from tests.support.models import AWQ, write_model
from tests.support.weights import SCHEMES, integers
from vllm_plugin_lowbit import hf, kernels
from vllm_plugin_lowbit.formats.gguf import read_blocks

fast_or_plain = pytest.mark.parametrize("fast", [True, False])


def adapted_layer(weight, dtype):
    base = hf.PackedLinear(weight, dtype=dtype)
    layers = torch.nn.Sequential(base, torch.nn.LayerNorm(1))  # PEFT wants some parameter.
    model = with_adapter(layers, target_modules=["0"])
    return model.to(dtype).base_model.model[0], base.packed


def compare_with_dequantized(weight, dtype):
    """Pairs of ours and fp32's: the output, then the gradients of the input, A and B."""
    layer, packed = adapted_layer(weight, dtype)
    x = torch.randn(3, 11, weight.in_features, dtype=dtype, requires_grad=True)
    leaves = x, layer.lora_A["default"].weight, layer.lora_B["default"].weight
    out, dense = layer(x), kernels.dequantize(packed)
    torch.testing.assert_close(dense, weight.dequantize(), rtol=2e-7, atol=0)
    grad = torch.randn_like(out)
    ours = out, *torch.autograd.grad(out, leaves, grad)
    x, a, b = (leaf.detach().float().requires_grad_() for leaf in leaves)
    adapter = x @ a.T @ b.T * 2
    expected = torch.autograd.grad(x @ dense.T + adapter, (x, a, b), grad.float())
    return zip(ours, (kernels.linear(x, packed) + adapter, *expected), strict=True)


def gguf_weight(kind):
    """From raw bytes, whose scales are finite because no byte is large."""
    values, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    return read_blocks(torch.randint(48, (37, 2048 // values * size), dtype=torch.uint8), kind)


KINDS = ["Q4_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS"]
every_weight = pytest.mark.parametrize("name", [*KINDS, *SCHEMES])


def weight_named(name):
    return gguf_weight(name) if name in KINDS else SCHEMES[name](37, 2048)


@every_weight
def test_fp32_has_the_bits_of_autograd_through_the_dequantized_weight(name):
    for ours, expected in compare_with_dequantized(weight_named(name), torch.float32):
        assert torch.equal(ours, expected)


@every_weight
def test_bf16_agrees_to_its_rounding(name):
    for ours, expected in compare_with_dequantized(weight_named(name), torch.bfloat16):
        assert ours.dtype == torch.bfloat16
        assert (ours - expected).abs().max() <= 2**-7 * expected.abs().max()


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(str(func.overloadpacket))
        return func(*args, **kwargs or {})


def test_the_operators_show_and_no_weight_is_saved():
    (layer, _), saved = adapted_layer(integers(37, 2048), torch.float32), []
    x = torch.randn(5, 2048, requires_grad=True)
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t)
    with Calls() as forward, hooks:
        out = layer(x).sum()
    with Calls() as backward:
        out.backward()
    assert forward.names.count("lowbit.linear") == forward.names.count("aten.addmm_") == 1
    assert not {"aten.add", "aten.mul", "lowbit.dequantize"} & set(forward.names)
    assert backward.names.count("lowbit.linear_grad_input") == 1
    assert max(tensor.numel() for tensor in saved) == x.numel()


@pytest.fixture(scope="module", params=["llama", "qwen3_moe"])
def checkpoint(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    torch.manual_seed(0)
    write_model(folder, request.param, AWQ, **EXPERTS if "moe" in request.param else {})
    return folder


def dense_twin(packed):
    """The same model in ordinary floats."""
    dense = AutoModelForCausalLM.from_config(copy.deepcopy(packed.config))
    state = packed.state_dict()
    for name, layer in packed.named_modules():
        if isinstance(layer, hf.PackedLinear):
            state[f"{name}.weight"] = layer.weight.clone()
        elif name.endswith(".experts"):
            gate, up, down = (
                torch.stack([kernels.dequantize(each) for each in kernels.experts.unstack(stack)])
                for stack in layer.stacks.values()
            )
            state |= {f"{name}.gate_up_proj": torch.cat([gate, up], 1), f"{name}.down_proj": down}
    dense.load_state_dict(state)
    return dense


def adapter_gradients(model, tokens):
    model.train()(tokens, labels=tokens).loss.backward()
    return {name: each.grad for name, each in model.named_parameters() if each.requires_grad}


@fast_or_plain
@pytest.mark.parametrize("checkpointing", [None, True, False], ids=["off", "reentrant", "on"])
def test_gradients_below_packed_layers_are_the_dense_models(checkpoint, fast, checkpointing):
    packed, tokens = hf.load_model(checkpoint, activations="float"), torch.randint(200, (2, 9))
    settings = {"target_modules": ["q_proj", "v_proj", "o_proj"], "use_rslora": True}
    dense = with_adapter(dense_twin(packed), False, **settings)
    if checkpointing is not None:
        packed.gradient_checkpointing_enable({"use_reentrant": checkpointing})
    packed = with_adapter(packed, fast, **settings)
    peft.set_peft_model_state_dict(packed, peft.get_peft_model_state_dict(dense))
    ours, expected = (adapter_gradients(model, tokens) for model in (packed, dense))
    torch.testing.assert_close(ours, expected, rtol=1e-3, atol=1e-5)


@fast_or_plain
@pytest.mark.parametrize("evaluation", [torch.no_grad, torch.inference_mode])
def test_every_adapter_trains_after_an_evaluation(checkpoint, fast, evaluation):
    tokens = torch.randint(200, (2, 9))
    with Calls() as calls:
        model = with_adapter(hf.load_model(checkpoint), fast, lora_dropout=0.1)
        with evaluation():
            model.eval()(tokens)
        gradients = adapter_gradients(model, tokens)
    assert len(gradients) >= 16
    assert all("lora_" in name and grad.abs().sum() > 0 for name, grad in gradients.items())
    assert "lowbit.dequantize" not in calls.names


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "model.gguf"
    write_gguf(path, "llama")
    return path


def test_the_fused_layer_does_what_pefts_does(file):
    tokens, outcomes = torch.randint(200, (2, 9)), []
    for fast in (True, False):
        torch.manual_seed(1)
        model = with_adapter(hf.load_model(file, activations="float"), fast, lora_dropout=0.3)
        model.add_adapter(
            "other", peft.LoraConfig(r=2, target_modules=["up_proj"], init_lora_weights=False)
        )
        logits = [model.train()(tokens).logits, model.eval()(tokens).logits]
        logits.append(model(tokens, adapter_names=["other", "__base__"]).logits)
        model.base_model.set_adapter(["default", "other"])
        logits.append(model(tokens).logits)
        with model.disable_adapter():
            logits.append(model(tokens).logits)
        outcomes.append(torch.stack(logits))
    torch.testing.assert_close(*outcomes, rtol=1e-3, atol=1e-3)
    assert torch.equal(logits[-1], hf.load_model(file, activations="float")(tokens).logits)
    assert torch.pdist(outcomes[0].flatten(1)).min() > 1


@pytest.mark.parametrize(("upcast", "dtype"), [(True, torch.float32), (False, torch.bfloat16)])
def test_adapters_keep_the_models_dtype_unless_they_are_upcast(file, upcast, dtype):
    config = hf.register_fast_lora(peft.LoraConfig(target_modules="all-linear"))
    model = hf.load_model(file, dtype=torch.bfloat16)
    model = peft.get_peft_model(model, config, autocast_adapter_dtype=upcast)
    gradients = adapter_gradients(model, torch.randint(200, (2, 9)))
    assert {grad.dtype for grad in gradients.values()} == {dtype}


def test_autocast(checkpoint):
    model, tokens = with_adapter(hf.load_model(checkpoint)), torch.randint(200, (2, 9))
    expected = model(tokens, labels=tokens).loss
    with torch.autocast("cpu", torch.bfloat16):
        result = model(tokens, labels=tokens)
    result.loss.backward()
    assert result.logits.dtype == torch.bfloat16
    assert abs(result.loss - expected) < 0.05
    assert all(each.grad.any() for each in model.parameters() if each.requires_grad)


@fast_or_plain
@pytest.mark.parametrize("safe", [True, False])
def test_merging_is_refused(file, fast, safe):
    with pytest.raises(RuntimeError, match="cannot be merged into it: rounding"):
        with_adapter(hf.load_model(file), fast).merge_and_unload(safe_merge=safe)


def test_training_a_packed_layer_in_full_is_refused(file):
    model = with_adapter(hf.load_model(file), modules_to_save=["embed_tokens"])
    with pytest.raises(RuntimeError, match="embed_tokens is packed and cannot be trained in full"):
        model.eval()(torch.randint(200, (2, 9)))


def test_a_saved_adapter_loads_again(file, tmp_path):
    model, tokens = (
        with_adapter(hf.load_model(file, activations="float")),
        torch.randint(200, (2, 9)),
    )
    model.save_pretrained(tmp_path)
    again = peft.PeftModel.from_pretrained(hf.load_model(file, activations="float"), tmp_path)
    torch.testing.assert_close(again(tokens).logits, model(tokens).logits, rtol=1e-3, atol=1e-3)
