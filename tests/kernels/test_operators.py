"""What torch asks of an operator, and what the operators ask of their arguments."""

import pytest
import torch

from tests.support.operators import operator_names, sample_arguments
from tests.support.weights import integers
from vllm_plugin_lowbit import kernels
from vllm_plugin_lowbit.kernels.cpu.library import native
from vllm_plugin_lowbit.kernels.cpu.packing import Layout


@pytest.mark.parametrize("name", operator_names())
def test_opcheck(name):
    arguments = [list(a) if isinstance(a, tuple) else a for a in sample_arguments()[name]]
    torch.library.opcheck(getattr(torch.ops.lowbit, name).default, tuple(arguments))


def test_linear_compiles_to_one_graph_for_any_batch():
    packed = kernels.pack(integers(20, 64))
    compiled = torch.compile(kernels.linear, backend="aot_eager", fullgraph=True, dynamic=True)
    for x in (torch.randn(2, 3, 64), torch.randn(40, 5, 64)):
        assert torch.equal(compiled(x, packed), kernels.linear(x, packed))


def test_a_traced_graph_names_no_class_of_ours():
    """vLLM could not save such a graph in its compile cache."""
    packed, sources = kernels.pack(integers(64, 64)), []
    stack = kernels.stack([packed] * 2)

    def model(ids):
        x = kernels.linear(kernels.embedding(ids[:, 0], packed), packed)
        return kernels.moe(x, None, stack, stack, ids.float(), ids) @ kernels.dequantize(packed)

    def keep_source(graph, inputs):
        sources.append(graph.code)
        return graph

    ids = torch.tensor([[1], [0]])
    assert torch.equal(torch.compile(model, backend=keep_source, fullgraph=True)(ids), model(ids))
    assert "vllm_plugin_lowbit" not in sources[0]


@pytest.mark.parametrize("field", Layout._fields)
def test_the_library_reads_each_field_of_a_layout_under_its_name(field):
    with pytest.raises(RuntimeError, match=f"layout's {field} is -1"):
        native.packed_bytes(kernels.pack(integers(20, 64)).layout._replace(**{field: -1}))


def test_dequant_int4_compiles_to_one_graph():
    arguments = sample_arguments()["dequant_int4"]
    compiled = torch.compile(kernels.dequant_int4, backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(*arguments), kernels.dequant_int4(*arguments))


@pytest.mark.parametrize(
    ("name", "index", "spoil", "message"),
    [
        ("linear", 0, lambda x: x[:, :63], "matrix of 64 columns"),
        ("linear", 0, lambda x: x.double(), "must be float32, float16 or bfloat16"),
        ("linear", 1, lambda data: data[:-1], "packed must have"),
        ("linear", 2, lambda layout: layout._replace(group_size=48), "do not fit together"),
        ("linear", 2, lambda layout: layout._replace(code=9), "code is 9"),
        ("linear", 3, lambda bias: bias[:19], "bias must have 20 elements"),
        ("linear_grad_input", 0, lambda grad: grad[:, :19], "matrix of 20 columns"),
        ("adapter_product", 2, lambda slots: slots + 1, "slot 2 is outside a stack of 2"),
        ("adapter_product", 1, lambda stacked: stacked[..., :32], "must be contiguous"),
        ("embedding", 0, lambda ids: ids + 1, "id 20 is outside"),
        ("embedding", 0, lambda ids: ids - 4, "id -1 is outside"),
        ("pack", 3, lambda columns: columns + 1, "past the last column"),
        ("pack", 10, lambda rows: rows + 8, "outside the codes"),
        ("pack", 6, lambda zeros: None, "just where the layout has them"),
        ("moe", 2, lambda ids: ids + 1, "names expert 2 of 2"),
        ("moe", 0, lambda x: x[:, :32], "do not fit each other"),
        ("moe", 11, lambda layouts: (), "expert 0 has no layout"),
        ("moe", 12, lambda name: "tanh", "unknown nonlinearity tanh"),
        ("moe", 10, lambda table: table[:1], "as many experts"),
        ("moe", 4, lambda table: None, "needs its data, and a table"),
        ("moe", 9, lambda data: data[:-1], "expert 1 is outside its data"),
        ("dequant_int4", 1, lambda scales: scales[:, :3], "scales must be"),
        ("dequant_int4", 2, lambda zeros: zeros.repeat(1, 2, 1), "zeros must be"),
        ("dequant_int4", 3, lambda signed: True, "no zero point"),
        ("recur", 5, lambda table: table + 3, "outside a cache"),
        ("recur", 6, lambda states: states.half(), "must be float32"),
        ("recur", 8, lambda weights: weights[1:], "weights must have 8 elements"),
        ("recur", 9, lambda groups: 3, "4 heads cannot form 3 groups"),
        ("keep_top_", 1, lambda k: k - 3, "top_k must be positive"),
        ("write_cache", 3, lambda slots: slots + 60, "outside a cache"),
        ("write_cache", 1, lambda keys: keys.half(), "the cache's dtype"),
        ("paged_attention", 3, lambda starts: starts + 1, "query_starts must run from 0"),
        ("paged_attention", 4, lambda lengths: lengths + 20, "longer than its row"),
        ("paged_attention", 4, lambda lengths: lengths - 1, "3 queries and a length of 2"),
        ("paged_attention", 5, lambda table: table + 4, "outside a cache"),
    ],
)
def test_bad_arguments_are_refused(name, index, spoil, message):
    arguments = list(sample_arguments()[name])
    arguments[index] = spoil(arguments[index])
    with pytest.raises(RuntimeError, match=message):
        getattr(torch.ops.lowbit, name)(*arguments)


def test_an_unknown_mode_or_device_is_refused():
    with pytest.raises(ValueError, match="'auto', 'float'"):
        kernels.linear(torch.ones(64), kernels.pack(integers(20, 64)), activations="int4")
    with pytest.raises(NotImplementedError, match="none for 'meta'"):
        kernels.pack(integers(20, 64), "meta")


def test_a_plan_that_is_gone_cannot_be_run():
    handle = native.Plan([], 16, 16).new_handle()
    for number in (handle, -1, 1 << 40):
        with pytest.raises(RuntimeError, match="no plan has the handle"):
            torch.ops.lowbit_plan.run(number, 0, torch.zeros(1, 16), 1, [])
