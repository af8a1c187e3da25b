"""Every change to vLLM is in the table, fits the installed release, and notices if it does not."""

import importlib
import json
import logging
import os
import pkgutil
import re
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest

from tests.support import engine
from tests.support.engine import in_fork
from tests.support.models import write_model
from tests.support.server import PROGRAMS
from tests.support.tiny_server import tiny_server, write_tiny_chat_model
from vllm_plugin_lowbit import serving
from vllm_plugin_lowbit.serving import seam_kinds as kinds
from vllm_plugin_lowbit.serving.seams import SEAMS

ROWS = [row for rows in SEAMS.values() for row in rows]
CHANGES = [(row, change) for row in ROWS for change in row.changes]


def module_of(row):
    return importlib.import_module(f"{serving.__name__}.{row.module}")


def problems_and_unlisted_subclasses():
    listed = {module_of(row) for row, change in CHANGES if isinstance(change, kinds.Overrides)}
    unlisted = []
    for found in pkgutil.walk_packages(serving.__path__, f"{serving.__name__}."):
        module = importlib.import_module(found.name)
        if module not in listed and any(kinds.Overrides().members(module)):
            unlisted.append(found.name)
    return list(filter(None, (row.problem() for row in ROWS))), unlisted


@pytest.mark.each_vllm
def test_every_row_fits_and_every_subclass_has_a_row():
    assert in_fork(problems_and_unlisted_subclasses) == ([], [])


def test_few_of_vllms_names_are_replaced():
    replacing = (kinds.Assignment, kinds.Patch, kinds.OnObjects)
    targets = [change.target for _, change in CHANGES if type(change) in replacing]
    assert len(targets) == len(set(targets))
    assert sum(target.startswith("vllm.") for target in targets) <= 50


def ways_to_lose_its_target(row, change):
    """Each is a name, and the places to delete it from."""
    if isinstance(change, kinds.Overrides):
        for subclass, name in change.members(module_of(row)):
            owners = [base for base in subclass.__mro__ if base.__module__.startswith("vllm.")]
            yield name, [(base, name) for base in owners if name in vars(base)]
    elif isinstance(change, kinds.Addition):
        module, path = change.target.split(":")
        yield path.split(".")[0], [(importlib.import_module(module), path.split(".")[0])]
    elif isinstance(change, kinds.Assignment):
        yield change._place()[1], [change._place()]


def outcome_of_installing(row):
    with mock.patch.object(logging.getLogger("vllm.lowbit"), "warning") as warning:
        try:
            with mock.patch.object(row, "_was_tried", False):
                row.install()
        except NotImplementedError as error:
            return "stops", str(error)
    return "warns", str(warning.call_args)


def renamings_that_pass_unnoticed():
    unnoticed, tried = [], 0
    for row, change in CHANGES:
        for name, places in list(ways_to_lose_its_target(row, change)):
            # Python's own `object` and torch's modules have some names too, which then take over.
            if not places or (name.startswith("__") and isinstance(change, kinds.Overrides)):
                continue
            with pytest.MonkeyPatch.context() as patch:
                for owner, attribute in places:
                    patch.delattr(owner, attribute)
                    patch.delitem(vars(owner).get("__annotations__", {}), attribute, raising=False)
                kind, message = outcome_of_installing(row)
            tried += 1
            if kind != ("stops" if row.required else "warns") or name not in message:
                unnoticed.append((row.module, name, kind, message))
    return unnoticed, tried


def test_losing_any_target_stops_the_start_or_warns_by_its_name():
    unnoticed, tried = in_fork(renamings_that_pass_unnoticed)
    assert unnoticed == []
    assert tried > 150


@pytest.mark.parametrize(
    ("theirs", "fits"),
    [
        (lambda self, request, tokens, limit=None: None, True),
        (lambda self, tokens, request, limit=None: None, False),
        (lambda self, request, count, limit=None: None, False),
        (lambda self, request, tokens, limit=None, *, deadline=None: None, False),
        (lambda self, request: None, False),
    ],
    ids=["same", "reordered", "renamed", "one more", "one fewer"],
)
def test_parameters_are_compared(theirs, fits):
    def ours(self, request, tokens, limit=None):
        pass

    if fits:
        kinds._check_parameters("target", ours, theirs)
    else:
        with pytest.raises(TypeError, match=r"target takes \(.*\), but lowbit expects \(request"):
            kinds._check_parameters("target", ours, theirs)


def start_without_a_method_of_the_runner(folder):
    from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner

    del StandaloneCPUModelRunner.postprocess_sampled
    return engine._refusal(folder)


def test_an_override_that_has_lost_its_base_stops_an_engine(tmp_path):
    write_model(tmp_path)
    message = in_fork(start_without_a_method_of_the_runner, tmp_path)
    assert re.search(r"cpu\.runner does not fit vLLM .*postprocess_sampled", message)


RENAMED = {  # One target of each kind, with the row that must notice.
    "_process_multimodal": ("renderers/base.py", "requests.images"),
    "CHUNK_SIZE": ("v1/worker/cpu/logprob.py", "cpu.sampling.logprobs"),
    "_image_io": ("multimodal/media/connector.py", "requests.media"),
    "_get_llama_4_attn_scale": ("model_executor/models/mistral.py", "models.mistral"),
    "use_fused_embedding": (
        "model_executor/layers/vocab_parallel_embedding.py",
        "layers.embedding",
    ),
    "get_model_path": ("engine/arg_utils.py", "setup.lone_file"),
}


@pytest.mark.slow
def test_doctor_names_each_kind_of_row_in_an_edited_copy_of_vllm(tmp_path):
    shutil.copytree(
        Path(find_spec("vllm").origin).parent, tmp_path / "vllm", copy_function=os.symlink
    )
    for name, (path, _) in RENAMED.items():
        file = tmp_path / "vllm" / path
        text = file.read_text()
        file.unlink()
        imported = re.search(rf"import .*\b{name}\b|^    {name},", text, re.M)
        edited = text.replace(name, f"{name}_2")
        file.write_text(
            edited.replace(f"{name}_2", f"{name} as {name}_2", 1) if imported else edited
        )
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "PYTHONDONTWRITEBYTECODE": "1"}
    command = [PROGRAMS / "lowbit", "doctor", "--json"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    problems = {row["module"]: row["problem"] for row in json.loads(done.stdout)["seams"]}
    assert done.returncode == 1
    assert {module for module, problem in problems.items() if problem} == {
        module for _, module in RENAMED.values()
    }
    for name, (_, module) in RENAMED.items():
        assert name in problems[module]


def lose_the_guard():
    from vllm_plugin_lowbit.serving.server import access

    access.KeyGuard = lambda app, tokens: app


def test_a_server_whose_guard_does_not_work_never_listens(tmp_path):
    model = write_tiny_chat_model(tmp_path)
    with (
        pytest.raises(AssertionError, match="let a request for /version pass without it"),
        tiny_server(model, "--api-key", "secret", prepare=lose_the_guard),
    ):
        pass
