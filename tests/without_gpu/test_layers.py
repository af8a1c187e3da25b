"""vLLM's layers through the GPU backend on fake tensors, and what its GPU models expect of them."""

import json
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file

from tests.support import writers
from tests.support.engine import in_fork, load_model, model_context
from tests.support.models import AWQ, BLOCK_FP8, DEEPSEEK, GPTQ, edit_tensors, write_model
from vllm_plugin_lowbit.kernels.gpu.device import LIBRARY


def as_static_fp8(name, weight):
    values, tensors = writers.fp8(weight, weight.shape)
    scales = {
        "weight_scale": tensors.pop("weight_scale_inv").view(1),
        "input_scale": torch.ones(1) / 77,
    }
    return values, tensors | scales


STATIC_FP8 = (writers.fp8_config(None, activation_scheme="static"), as_static_fp8)
MIXTRAL = {"num_local_experts": 4, "num_experts_per_tok": 2}


def load_for_a_gpu(folder, **options):
    """With the GPU's layouts, in the host's memory."""
    from vllm_plugin_lowbit import kernels
    from vllm_plugin_lowbit.kernels import backends
    from vllm_plugin_lowbit.kernels.gpu import backend
    from vllm_plugin_lowbit.serving.layers import adoption, linear

    def zeros(x, parts, *rest):
        return x.new_zeros(len(x), parts[0].out_features)

    backends.backend_for = lambda device: backend
    adoption.adopt_latent_heads = lambda *arguments: None  # Only a CPU does.
    kernels.self_check = lambda *weight, **options: set()
    backend.check_lookup = backend.check_mixture = lambda *arguments: None
    with mock.patch.object(linear, "fused_linear", zeros):  # Latent attention multiplies on load.
        return load_model(folder, **options)


def operators_called(folder):
    from tests.without_gpu.dry_run import GPU, dry_run, on_gpu

    torch.ops.load_library(str(LIBRARY))

    def rows(columns, tokens, dtype=torch.float16):
        return torch.empty(tokens, columns, dtype=dtype, device=GPU)

    with dry_run(90) as run:
        model = load_for_a_gpu(folder)
        with run.fake():
            calls = []
            for layer in model.modules():
                method = getattr(layer, "quant_method", None)
                if getattr(method, "stacks", ()):
                    method.stacks = list(map(on_gpu, method.stacks))
                    routes = (rows(2, 3, torch.float32), rows(2, 3, torch.int32))
                    calls.append((method.apply, layer, rows(128, 3), *routes))
                elif getattr(method, "weights", ()):
                    method.weights = list(map(on_gpu, method.weights))
                    inputs = method.weights[0].in_features
                    calls += [(method.apply, layer, rows(inputs, tokens)) for tokens in (3, 300)]
                    if hasattr(method, "embedding") and hasattr(layer, "org_vocab_size"):
                        calls.append((method.embedding, layer, rows(1, 3, torch.int64)))
            for function, *arguments in calls:
                assert function(*arguments).device == GPU
        with run.fake(through_backend=False):
            whole = torch.compile(
                lambda: [f(*rest) for f, *rest in calls], fullgraph=True, backend="eager"
            )
            assert len(whole()) == len(calls)
    return set(run.calls)


@pytest.mark.skipif(not LIBRARY.exists(), reason="build with LOWBIT_CUDA=1")
@pytest.mark.parametrize(
    ("family", "format_", "settings", "expected"),
    [
        ("llama", GPTQ, {}, {"cuda_w4a16", "cuda_dequantize_packed", "embedding"}),
        ("mixtral", AWQ, MIXTRAL, {"cuda_w4a16", "moe", "cuda_w4a16_grouped"}),
        ("deepseek_v3", BLOCK_FP8, DEEPSEEK, {"cuda_quantize_blocks", "cuda_block_fp8", "moe"}),
        ("qwen3", STATIC_FP8, {}, {"_scaled_mm"}),
    ],
)
def test_no_layer_waits_for_the_gpu_or_breaks_the_graph(
    tmp_path, family, format_, settings, expected
):
    write_model(tmp_path, family, format_, **settings)
    assert expected <= in_fork(operators_called, tmp_path)


def static_scales(folder):
    from tests.without_gpu.dry_run import dry_run

    with dry_run(90):
        attention = load_for_a_gpu(folder).model.layers[0].self_attn
    return [
        layer.quant_method.weights[0].layout.has_input_scale
        for layer in (attention.o_proj, attention.kv_b_proj)
    ]


def test_the_matrix_that_is_read_back_through_an_identity_drops_its_static_scale(tmp_path):
    write_model(tmp_path, "deepseek_v3", STATIC_FP8, **DEEPSEEK)
    assert in_fork(static_scales, tmp_path) == [1, 0]


def cache_scales(folder, kv_cache_dtype):
    from vllm.model_executor.layers.attention import Attention

    layers = load_model(folder, kv_cache_dtype=kv_cache_dtype).modules()
    return [
        (layer._k_scale_float, float(layer._v_scale))
        for layer in layers
        if isinstance(layer, Attention)
    ]


@pytest.mark.parametrize("family", ["llama", "qwen3"])
@pytest.mark.parametrize(
    ("cache", "expected"),
    [("fp8", [(0.25, 3), (0.5, 6)]), ("fp8_e5m2", [(1, 1)] * 2), ("auto", [(1, 1)] * 2)],
)
def test_a_cache_in_e4m3_gets_the_stored_scales(tmp_path, family, cache, expected):
    write_model(tmp_path, family, AWQ)
    scales = {
        f"model.layers.{layer}.self_attn.{kind}_scale": torch.tensor([value * (layer + 1)])
        for layer in range(2)
        for kind, value in (("k", 0.25), ("v", 3.0))
    }
    edit_tensors(tmp_path, lambda tensors: tensors.update(scales))
    assert in_fork(cache_scales, tmp_path, cache) == expected


def indexer_keys(folder, tensors):
    """Builds, loads and finishes an indexer's projections as DeepSeek-V3.2 does."""
    from vllm.model_executor.layers import sparse_attn_indexer
    from vllm.model_executor.model_loader import get_model_loader, utils
    from vllm.model_executor.models.utils import AutoWeightsLoader

    from vllm_plugin_lowbit.serving.loading.matrix_loader import LoadSettings

    LoadSettings.is_gpu = True  # A CPU has an indexer of its own.
    with model_context(folder, dtype="bfloat16") as config:
        indexer = torch.nn.Module()
        indexer.head_dim, indexer.n_head, indexer.process_weights_after_loading = 128, 4, None
        sparse_attn_indexer.init_indexer_wk_weights_proj(
            indexer, 320, config.quant_config, "indexer"
        )
        del indexer.process_weights_after_loading
        model = torch.nn.ModuleDict({"indexer": indexer})
        stored = {f"indexer.wk.{suffix}": tensor for suffix, tensor in tensors.items()}
        stored["indexer.weights_proj.weight"] = torch.ones(4, 320)
        loaded = AutoWeightsLoader(model).load_weights(stored.items())
        get_model_loader(config.load_config).track_weights_loading(model, loaded, quantized=True)
        utils.process_weights_after_loading(model, config.model_config, torch.device("cpu"))
        sparse_attn_indexer.fuse_indexer_wk_weights_proj(indexer)
        return indexer.wk_weights_proj.weight.clone()


def compressed_fp8(strategy, **extra):
    weights = {"num_bits": 8, "type": "float", "strategy": strategy, **extra}
    group = {"targets": ["Linear"], "weights": weights}
    return writers.compressed_config(group, format="float-quantized")


@pytest.fixture
def folder_with(tmp_path):
    def write(quantization):
        config = {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3"}
        (tmp_path / "config.json").write_text(
            json.dumps(config | {"quantization_config": quantization})
        )
        save_file({"model.norm.weight": torch.ones(8)}, tmp_path / "model.safetensors")
        return tmp_path

    return write


@pytest.mark.parametrize(
    ("quantization", "block", "suffix"),
    [
        (writers.fp8_config(), (128, 128), "weight_scale_inv"),
        (writers.fp8_config(), None, None),
        (writers.fp8_config(None), (128, 320), "weight_scale"),
        (compressed_fp8("block", block_structure=[128, 128]), (128, 128), "weight_scale"),
        (compressed_fp8("channel"), (1, 320), "weight_scale"),
        (writers.awq_config(), None, None),
    ],
)
def test_the_indexer_gets_its_keys(folder_with, quantization, block, suffix):
    values = torch.randn(128, 320).bfloat16()
    tensors = {"weight": values}
    if block:
        values, tensors = writers.fp8(values.float(), block)
        tensors = {suffix: tensors["weight_scale_inv"], "weight": tensors["weight"]}
    fused = in_fork(indexer_keys, folder_with(quantization), tensors)
    assert torch.equal(fused, torch.cat([values.bfloat16(), torch.ones(4, 320).bfloat16()]))


@pytest.mark.parametrize(
    ("dtype", "kept", "message"),
    [
        (torch.float8_e4m3fn, ["weight"], "indexer.wk.weight_scale_inv is missing"),
        (
            torch.float8_e5m2,
            ["weight", "weight_scale_inv"],
            "indexer.wk.weight is torch.float8_e5m2",
        ),
    ],
)
def test_keys_that_vllm_would_get_wrong_are_refused(folder_with, dtype, kept, message):
    _, tensors = writers.fp8(torch.randn(128, 320), dtype=dtype)
    with pytest.raises(ValueError, match=message):
        in_fork(
            indexer_keys, folder_with(writers.fp8_config()), {name: tensors[name] for name in kept}
        )


def compile_key(folder):
    from vllm.compilation.caching import compute_env_and_config_hashes
    from vllm.model_executor.model_loader import get_model

    with model_context(folder) as config:
        get_model(vllm_config=config)
        return compute_env_and_config_hashes(config)[1]


def test_a_checkpoint_that_is_packed_differently_gets_its_own_compiled_graph(tmp_path):
    write_model(tmp_path, "qwen3", AWQ)
    before = in_fork(compile_key, tmp_path)
    assert in_fork(compile_key, tmp_path) == before
    name = "model.layers.1.mlp.down_proj.scales"
    edit_tensors(tmp_path, lambda tensors: tensors.update({name: tensors[name].float()}))
    assert in_fork(compile_key, tmp_path) != before
