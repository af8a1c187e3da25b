"""Ranks on one host open no port to other machines."""

import contextlib
import ctypes
import os
import pickle
import socket

import psutil
import pytest

from tests.support import engine
from tests.support.engine import in_fork
from tests.support.models import write_model

VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "VLLM_HOST_IP")
OUTSIDE = "127.0.0.2"  # Stands in for a container's address.
CLONE_NEWUTS = 0x04000000


def forget_the_test_suites_settings():
    for name in VARIABLES:
        os.environ.pop(name, None)


def listening_addresses():
    ours = [psutil.Process(), *psutil.Process().children(recursive=True)]
    sockets = []
    for process in ours:
        with contextlib.suppress(psutil.NoSuchProcess):
            sockets += process.net_connections("tcp")
    return {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}


def addresses_of_an_engine(folder, ranks):
    forget_the_test_suites_settings()
    # Where that is allowed, this process gets a host name of its own, which gloo would listen on.
    if ctypes.CDLL(None).unshare(CLONE_NEWUTS) == 0:
        socket.sethostname(OUTSIDE)
    llm = engine.start(folder, tensor_parallel_size=ranks, enforce_eager=True)
    try:
        engine.prefill_logprobs(llm, [5, 6, 7])
        settings = llm.collective_rpc(lambda _: os.environ["GLOO_SOCKET_IFNAME"])
        return listening_addresses(), settings
    finally:
        llm.llm_engine.engine_core.shutdown()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_model(folder)
    return folder


@pytest.mark.parametrize("ranks", [1, 2])
def test_an_engine_listens_on_loopback_only(model, ranks):
    assert in_fork(addresses_of_an_engine, model, ranks) == ({"127.0.0.1"}, ["lo"] * ranks)


def settings_by_layout(folder):
    from torch.distributed import rendezvous
    from vllm.config import KVEventsConfig
    from vllm.distributed import utils
    from vllm.engine.arg_utils import EngineArgs

    from vllm_plugin_lowbit.serving.server import loopback

    def settings(**options):
        EngineArgs(str(folder), skip_tokenizer_init=True, **options).create_engine_config()
        return [os.environ.get(name) for name in VARIABLES]

    forget_the_test_suites_settings()
    assert settings(data_parallel_size=2) == ["lo", "lo", "127.0.0.1"]
    stores = [
        utils.create_tcp_store("127.0.0.1", 0, is_master=True, wait_for_workers=False),
        next(rendezvous("tcp://127.0.0.1:0", 0, 1))[0],
    ]
    assert listening_addresses() == {"127.0.0.1"}
    for store in stores:
        store.set("key", "value")
        assert utils.create_tcp_store("127.0.0.1", store.port).get("key") == b"value"

    for several_hosts in (
        {"nnodes": 2, "tensor_parallel_size": 2, "master_addr": "head"},
        {"data_parallel_size": 2, "data_parallel_size_local": 1, "data_parallel_address": "head"},
    ):
        assert settings(**several_hosts) == [None] * 3
        assert not loopback._wanted  # So a store is left as torch opens it.
    assert settings(kv_events_config=KVEventsConfig()) == ["lo", None, None]
    os.environ.update(GLOO_SOCKET_IFNAME="mine", VLLM_HOST_IP=OUTSIDE)
    assert settings() == ["mine", "lo", OUTSIDE]


def test_stores_several_hosts_and_a_users_own_settings(model):
    in_fork(settings_by_layout, model)


def settings_without_our_platform(folder):
    """A GPU's platform and worker call nothing of ours."""
    from vllm.engine.arg_utils import EngineArgs
    from vllm.platforms import current_platform

    from vllm_plugin_lowbit.serving.setup.engine_config import create_engine_config

    type(current_platform).check_and_update_config = classmethod(lambda *_: None)
    forget_the_test_suites_settings()
    config = EngineArgs(str(folder), skip_tokenizer_init=True).create_engine_config()
    seen = [os.environ.get("NCCL_SOCKET_IFNAME")]
    forget_the_test_suites_settings()
    pickle.loads(pickle.dumps(config))  # As a worker receives it.
    seen.append(os.environ.get("NCCL_SOCKET_IFNAME"))
    config.quant_config = None
    create_engine_config(lambda *_: config, EngineArgs(str(folder), skip_tokenizer_init=True))
    return [*seen, os.environ.get("NCCL_SOCKET_IFNAME")]


def test_any_platform_is_covered_but_only_where_lowbit_runs_the_model(model):
    assert in_fork(settings_without_our_platform, model) == ["lo", "lo", None]
