"""Runs the `lowbit` command in the test's own process."""

import contextlib
import io
import json
import resource

import torch

from vllm_plugin_lowbit import hf
from vllm_plugin_lowbit.cli import main


def lowbit(*arguments, status=0):
    """Returns what it printed, or what that says if it is JSON."""
    out, errors = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(errors):
        assert main(list(map(str, arguments))) == status, errors.getvalue()
    return (
        json.loads(out.getvalue()) if "--json" in arguments else out.getvalue() + errors.getvalue()
    )


@contextlib.contextmanager
def files_of_at_most(size):
    """As on a disk that is full at that point. Python ignores the signal that comes with it."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@torch.no_grad()
def exact_logits(model, tokens, **options):
    return hf.load_model(model, activations="float", **options)(tokens[None]).logits[0]
