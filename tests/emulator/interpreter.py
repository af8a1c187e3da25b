"""Changes to Triton's interpreter, for right results in narrow floats and for speed."""

import dataclasses

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

NARROW = {tl.bfloat16: torch.bfloat16, tl.float8e4nv: torch.float8_e4m3fn}


def skip_idle_work():
    builder, launch = interpreter.interpreter_builder, interpreter.GridExecutor.__call__
    # It would look for overflows in every sum of integers, and report none outside debug mode.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
    patch_language, scopes = interpreter._patch_lang, {}

    def patch_once(function):
        """It would patch the language again for every call inside a kernel."""
        if (module := function.__globals__["__name__"]) not in scopes:
            scopes[module] = patch_language(function)
        return scopes[module]

    def launch_afresh(*args, **kwargs):
        scopes.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


def mend():
    """It holds bf16 and FP8 as integers, and gets some of their arithmetic wrong."""
    builder = interpreter.InterpreterBuilder
    plain_cast, plain_dot = builder.cast_impl, builder.create_dot

    def cast(self, source, target, rounding=None):
        source, target = widened(source), target.scalar
        if target not in NARROW:
            return plain_cast(self, source, target)
        values = torch.tensor(source.data, dtype=torch.float32)
        if target.is_fp8():
            values = values.clamp(-448, 448)  # A GPU saturates.
        bits = values.to(NARROW[target]).view(torch.uint8 if target.is_fp8() else torch.uint16)
        return interpreter.TensorHandle(bits.numpy(), target)

    builder.cast_impl = builder.create_fp_to_fp = cast
    builder.create_dot = lambda self, a, b, *rest: plain_dot(self, widened(a), widened(b), *rest)
    np.seterr(all="ignore")  # Nor does a GPU complain about the rows that nothing reads.


def widened(handle):
    dtype = NARROW.get(handle.dtype.scalar)
    if dtype is None:
        return handle
    values = torch.tensor(handle.data).view(dtype).float()
    return interpreter.TensorHandle(values.numpy(), tl.float32)
