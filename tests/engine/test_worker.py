"""The memory that a worker plans with and gives back, and the calls that it refuses."""

import gc
import weakref

import pytest
import torch

from tests.support import engine
from tests.support.engine import in_fork, runner_of
from tests.support.families import GEMMA_4_SHARING
from tests.support.models import AWQ, write_model


def worker_of(llm):
    return llm.llm_engine.engine_core.engine_core.model_executor.driver_worker.worker


def try_calls_on_weights(folder):
    llm = engine.start(folder)
    before, core = engine.prefill_logprobs(llm, [5, 6, 7]), llm.llm_engine.engine_core
    calls = {"reload_weights": (), "save_sharded_state": (str(folder / "saved"),)}
    for name, args in (calls | {"save_tensorized_model": (None,)}).items():
        for call in (llm.collective_rpc, core.engine_core.model_executor.collective_rpc):
            with pytest.raises(NotImplementedError, match=f"does not support {name}"):
                call(name, args=args)
    with pytest.raises(NotImplementedError, match="does not support save_sharded_state"):
        core.save_sharded_state(str(folder / "saved"))
    with pytest.raises(NotImplementedError, match="does not support reset_weights"):
        llm.collective_rpc("reset_weights")
    assert runner_of(llm).planned is not None
    assert torch.equal(engine.prefill_logprobs(llm, [5, 6, 7]), before)


def test_calls_that_would_miss_packed_weights_are_refused_and_change_nothing(tmp_path):
    write_model(tmp_path, format_=AWQ)
    (tmp_path / "saved").mkdir()
    in_fork(try_calls_on_weights, tmp_path)
    assert not any((tmp_path / "saved").iterdir())


def survivors_of_del(folder):
    gc.freeze = lambda: None  # vLLM would undo it on shutdown, but the fork server stubs that out.
    survivors = []
    for options in ({}, {"enable_lora": True}, {}):
        llm = engine.start(folder, **options)
        engine.prefill_logprobs(llm, [5, 6, 7])
        model = runner_of(llm).model
        methods = [getattr(layer, "quant_method", None) for layer in model.modules()]
        storages = [w.data.untyped_storage() for m in methods for w in getattr(m, "weights", [])]
        storages.append(runner_of(llm).kv_caches[0].untyped_storage())
        watched = [weakref.ref(each) for each in (model, *storages)]
        del llm, model, methods, storages
        gc.collect()
        survivors.append(sum(each() is not None for each in watched))
    return survivors


def test_del_frees_the_model_each_time(tmp_path):
    write_model(tmp_path, format_=AWQ)
    assert in_fork(survivors_of_del, tmp_path) == [0, 0, 0]


def plan_and_cache_bytes(folder, free):
    from vllm_plugin_lowbit import host

    host.free_memory = lambda: free
    llm = engine.start(folder, max_num_batched_tokens=8192)
    arena = runner_of(llm).planned.plan._arena.nbytes
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(worker_of(llm).cache_config, "kv_cache_memory_bytes", free - arena + 1)
        with pytest.raises(ValueError, match="for the steps' buffers"):
            worker_of(llm).determine_available_memory()
    return arena, worker_of(llm).plan_bytes(), worker_of(llm).determine_available_memory()


def test_the_plans_buffers_are_set_aside_before_the_cache_is_sized(tmp_path):
    write_model(tmp_path, "gemma4_text", **GEMMA_4_SHARING)
    free = 150 << 20
    arena, set_aside, cache = in_fork(plan_and_cache_bytes, tmp_path, free)
    assert arena <= set_aside < 3 * arena
    assert cache <= (free - arena) / 2
