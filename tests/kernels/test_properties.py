"""Seeded properties: a call gives the right result or is refused, and nothing can crash.

tests/sanitizers runs these again, on a build that notices every stray access.
"""

import contextlib
import random
from functools import partial
from itertools import product

import pytest
import torch

from tests.kernels import references
from tests.support.attention import make_batch
from tests.support.experts import assert_close
from tests.support.operators import sample_arguments, sample_names
from tests.support.weights import SCHEMES
from vllm_plugin_lowbit import kernels
from vllm_plugin_lowbit.kernels.cpu.library import native

FLOATS = [torch.float32, torch.float16, torch.bfloat16]
DTYPES = [*FLOATS, torch.float64, torch.float8_e4m3fn, torch.uint8, torch.int32, torch.int64]
NUMBERS = [-(1 << 63), -(1 << 31), -1, 0, 1, 2, 3, 16, 17, 48, 1 << 20, (1 << 31) - 1, 1 << 32]


def pack_on_the_heap(weight):
    """Where a sanitizer guards both ends."""
    packed = kernels.pack(weight)
    return packed._replace(data=packed.data.clone())


@pytest.mark.parametrize("scheme", SCHEMES)
def test_any_shape_of_product(scheme, isa):
    draw = random.Random(scheme)
    for tokens in (1, draw.randint(2, 13), draw.randint(48, 55)):
        weight = SCHEMES[scheme](draw.randint(1, 80), draw.randint(1, 600 if tokens < 48 else 70))
        packed, dense = pack_on_the_heap(weight), weight.dequantize(torch.float64)
        x = torch.randn(tokens, weight.in_features)
        x[1::2, draw.randrange(weight.in_features)] *= 100
        x = x.to(draw.choice(FLOATS))
        exact, bound = x.double() @ dense.T, x.double().abs() @ dense.abs().T + 1e-3
        coarseness = x.double().abs().amax(1, keepdim=True) / 127 * dense.abs().sum(1)
        rounding = max(torch.finfo(x.dtype).eps, 1e-5) * bound
        for activations, limit in (("float", rounding), ("auto", rounding + coarseness)):
            assert (
                (kernels.linear(x, packed, activations=activations) - exact).abs() <= limit
            ).all()
        assert_close(kernels.dequantize(packed), dense, 1e-6)


@pytest.mark.parametrize("seed", range(10))
def test_any_shape_of_attention(seed, isa):
    draw = random.Random(seed)
    lengths = [draw.randint(1, 90) for _ in range(draw.randint(1, 3))]
    heads, sizes = draw.randint(1, 2), (draw.randint(1, 70), draw.randint(1, 70))
    dtype = [*FLOATS, torch.float8_e4m3fn, torch.float8_e5m2][seed % 5]
    types = {"dtype": dtype} if dtype in FLOATS else {"cache_dtype": dtype}
    batch = make_batch(
        lengths, heads * draw.randint(1, 3), heads, *sizes, draw.choice([16, 48]), **types
    )
    spans = [(draw.randint(0, length - 1), length) for length in lengths]
    options = {"scale": 0.2, "window": draw.choice([None, draw.randint(1, 90)])}
    out = batch.run(spans, **options)
    expected, eps = batch.expected(spans, **options), torch.finfo(out.dtype).eps
    torch.testing.assert_close(out.double(), expected, rtol=eps, atol=2e-5)


def with_element(tensor, place, value):
    tensor.view(-1)[place] = value
    return tensor


def variations(value):
    """Other values for an argument: their names, whether they must be refused, and their makers."""
    if isinstance(value, torch.Tensor):
        yield "None", False, lambda t: None
        yield "with a dimension more", False, lambda t: t[None]
        for dtype in DTYPES:
            is_taken = dtype != torch.float64 and (dtype in FLOATS) == (value.dtype in FLOATS)
            is_cache = value.dim() == 4 and dtype == torch.float8_e4m3fn
            yield dtype, not (is_taken or is_cache), partial(torch.Tensor.to, dtype=dtype)
        for d, size in enumerate(value.shape):
            yield f"without dimension {d}", False, lambda t, d=d: t.select(d, 0).clone()
            yield f"doubled in {d}", False, lambda t, d=d: torch.cat([t, t], d)
            yield f"a view in {d}", False, lambda t, d=d: torch.cat([t * 0, t], d).chunk(2, d)[1]
            yield (
                f"strided in {d}",
                False,
                lambda t, d=d: torch.stack([t, t * 0], d + 1).select(d + 1, 0),
            )
            for kept in (0, size - 1):
                yield f"{kept} in {d}", False, lambda t, d=d, n=kept: t.narrow(d, 0, n).clone()
        for place, number in product((0, -1), (-1, 1 << 20)):
            if value.dtype in (torch.int32, torch.int64):
                yield (
                    f"{number} at {place}",
                    False,
                    partial(with_element, place=place, value=number),
                )
    elif isinstance(value, tuple):
        yield "a field short", True, lambda t: t[:-1]
        for at, number in product(range(len(value)), (-1, 1 << 32)):
            yield f"{number} at {at}", True, lambda t, i=at, n=number: (*t[:i], n, *t[i + 1 :])
    elif isinstance(value, torch.dtype):
        for dtype in DTYPES:
            yield dtype, dtype not in FLOATS, lambda _, dtype=dtype: dtype
    elif isinstance(value, str):
        yield "unknown", True, str.upper
    elif isinstance(value, int | float) and not isinstance(value, bool):
        for number in (-1, 0, value + 1, 2 * value):
            yield number, number < 0 and isinstance(value, int), lambda _, n=number: n


def copies(arguments):
    return [each.detach().clone() if torch.is_tensor(each) else each for each in arguments]


def assert_right(name, result, arguments, unchanged):
    """The operator has run on `arguments`, and `unchanged` is what they were before."""
    expected = getattr(references, name)(*unchanged)
    if name == "pack":
        result, arguments, unchanged = (
            references.dense_panels(*arguments[:2]),
            arguments[1:],
            unchanged[1:],
        )
    for ours, theirs in zip([result, *arguments], [expected, *unchanged], strict=True):
        if torch.is_tensor(ours):
            eps = torch.finfo(ours.dtype).eps if ours.is_floating_point() else 0
            ours, theirs = ours.double(), theirs.double()
            slack = 1e-5 * theirs.nan_to_num(neginf=0).abs().max() if theirs.numel() and eps else 0
            torch.testing.assert_close(ours, theirs, rtol=eps, atol=float(slack))


@pytest.mark.parametrize("sample", sample_names())
def test_a_varied_argument_is_refused_or_gives_the_right_result(sample):
    name, given = sample.partition(".")[0], sample_arguments()[sample]
    call = getattr(torch.ops.lowbit, name)
    valid = [each if each is not True else False for each in given]  # In floats.
    assert_right(name, call(*(arguments := copies(valid))), arguments, copies(valid))
    for place, value in enumerate(valid):
        for label, must_be_refused, vary in variations(value):
            arguments, unchanged = copies(valid), copies(valid)
            arguments[place], unchanged[place] = vary(arguments[place]), vary(unchanged[place])
            try:
                result = call(*arguments)
            except RuntimeError:
                continue
            try:
                assert not must_be_refused
                assert_right(name, result, arguments, unchanged)
            except Exception as error:
                raise AssertionError(f"{name} took argument {place} as: {label}") from error


def spoiled_tensor(tensor, draw):
    tensor, dimension = tensor.detach().clone(), draw.randrange(tensor.dim())
    size = tensor.shape[dimension]

    def with_one_value():
        number = draw.choice(NUMBERS if tensor.dtype != torch.uint8 else [0, 127, 255])
        value = draw.choice([torch.nan, torch.inf, 1e30]) if tensor.is_floating_point() else number
        tensor.view(-1)[draw.randrange(tensor.numel())] = torch.tensor(value).to(tensor.dtype)
        return tensor

    def repeated():
        shape = list(tensor.shape)
        shape[dimension] = draw.choice([size, 1 << 32])
        return tensor.narrow(dimension, 0, 1).expand(shape)

    return draw.choice(
        [
            with_one_value,
            with_one_value,
            repeated,
            lambda: tensor.contiguous().view(torch.uint8).random_().view(tensor.dtype),
            lambda: tensor.narrow(dimension, 0, draw.choice([0, size // 2, size - 1])).clone(),
            lambda: torch.cat([tensor, tensor], dimension),
            lambda: tensor.transpose(dimension, -1).contiguous().transpose(dimension, -1),
            lambda: torch.zeros(tensor.shape, dtype=draw.choice(DTYPES)),
            lambda: tensor.select(dimension, 0).clone(),
            lambda: tensor[None],
        ]
    )()


def spoiled(value, draw):
    if isinstance(value, torch.Tensor):
        return spoiled_tensor(value, draw) if draw.random() < 0.95 else None
    if isinstance(value, tuple):
        place = draw.randrange(len(value))
        return (
            *value[:place],
            *[spoiled(value[place], draw)] * (place % 9 < 8),
            *value[place + 1 :],
        )
    if isinstance(value, str):
        return "tanh"
    if isinstance(value, bool | torch.dtype | float):
        return draw.choice({bool: [True, False], float: [torch.nan, -1.0]}.get(type(value), DTYPES))
    return None if value is None else draw.choice([*NUMBERS, *range(9), value - 1, value + 1])


def survive(call, valid, draw, trials, refusal=RuntimeError):
    """Spoils one or two arguments at a time, past where any result could be called right."""
    for _ in range(trials):
        arguments = copies(valid)
        for place in draw.sample(range(len(arguments)), draw.choice([1, 1, 2])):
            arguments[place] = spoiled(arguments[place], draw)
        with contextlib.suppress(refusal):
            call(*arguments)


@pytest.mark.parametrize("name", sample_names())
def test_spoiled_arguments_never_crash_an_operator_or_leave_a_trace(name, isa):
    call, valid = getattr(torch.ops.lowbit, name.partition(".")[0]), sample_arguments()[name]
    before, after = copies(valid), copies(valid)
    expected = call(*before)
    survive(call, valid, random.Random(name + isa), 250)
    for ours, theirs in zip([call(*after), *after], [expected, *before], strict=True):
        assert not torch.is_tensor(ours) or torch.equal(ours, theirs)


def run_small_plan(op, count, repeats, place, kept, k, columns, ids, table, arena, tokens):
    plan, kinds, arena_at = native.Plan([1.0] * 64, kept, 96), native.KINDS, lambda at: [(1, at)]
    handle = plan.new_handle()
    table = torch.ops.lowbit_plan.keep(handle, table)
    plan.add(kinds["lookup"], index=arena_at(0), out=[(2, 16)], table=table, columns=columns)
    operands = {"left": [(place % 4, place // 4)], "right": [(0, 0)]}  # Each a space and an offset.
    plan.add(kinds["rows"], op=op, out=arena_at(16), counts=[count], repeats=[repeats], **operands)
    results = {"values": arena_at(64), "indices": arena_at(96)}
    plan.add(kinds["top_k"], x=arena_at(16), count=count, k=k, **results)
    plan.end_segment()
    arena[:, 0] = ids
    torch.ops.lowbit_plan.run(handle, 0, arena, tokens, [])


def test_spoiled_steps_never_crash_a_plan(isa):
    tensors = torch.tensor([0.0, 4, 2]), torch.randn(5, 20), torch.zeros(3, 128)
    valid = (1, 20, 0, 16 * 4 + 2, 128, 3, 20, *tensors, 3)
    run_small_plan(*valid)
    survive(run_small_plan, valid, random.Random(isa), 400, (IndexError, RuntimeError, TypeError))


def test_any_bytes_in_any_layout_that_is_accepted(isa):
    draw, accepted = random.Random(isa), 0
    packed = (kernels.pack(SCHEMES[name](1, 32)) for name in ("int4", "vectors", "half-vectors"))
    books = [each.layout.codebook for each in packed]
    while accepted < 150:
        sizes = draw.randint(1, 70), draw.randint(1, 330), 32 * draw.randint(1, 10)
        ranges = range(7), range(2, 9), (16, 32, 64, 128), range(9), (0, 1), range(256), (0, 1)
        layout = [*sizes, *map(draw.choice, ranges), draw.randrange(10), draw.choice(books)]
        try:
            data = torch.randint(256, (native.packed_bytes(layout),), dtype=torch.uint8)
        except RuntimeError:
            continue
        x, accepted = torch.randn(draw.choice([1, 5, 50]), sizes[1]), accepted + 1
        assert torch.ops.lowbit.linear(x, data, layout, None, accepted % 4 > 0).shape[1] == sizes[0]
        assert torch.ops.lowbit.dequantize(data, layout, torch.float16).shape == sizes[:2]
