import os
from pathlib import Path

import pytest
import torch

os.environ.update(
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    OMP_WAIT_POLICY="passive",  # Tests share the cores, and torch would spin on them.
    VLLM_PLUGINS="lowbit",
    VLLM_CACHE_ROOT=str(Path(__file__).resolve().parents[1] / "build" / "vllm-cache"),
)

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # Each worker has about one core. lowbit's own threads stay.

# Without a GPU, tests/without_gpu runs these in a process that emulates one.
collect_ignore = [] if torch.cuda.is_available() or "LOWBIT_EMULATOR" in os.environ else ["gpu"]
collect_ignore.append("gpu_smoke")  # Slow, so it runs only when it is named.
collect_ignore += [] if "LOWBIT_REHEARSAL" in os.environ else ["rehearsal"]


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="count a skipped test as failed")
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]
    # Each file goes to the next free worker. With the long ones first, the workers end together.
    slow = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: (item.path not in slow, item.path.parent.name != "engine"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips"):
        report.outcome = "failed"
    return report


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
