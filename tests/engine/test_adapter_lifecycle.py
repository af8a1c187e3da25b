"""Adapters that are retrained, replaced, evicted or deleted while the engine runs."""

import asyncio
import os
import shutil

import pytest
import torch

from tests.support import engine
from tests.support.adapters import edited_copy, next_logprobs, request_for, write_adapter
from tests.support.engine import as_tensor, in_fork
from tests.support.models import AWQ, write_model

LORA = {"dtype": "float32", "enable_lora": True, "block_size": 32, "max_model_len": 128}
FLOAT = {"activations": "float"}


class Trainer:
    """Has three versions of an adapter, and knows what each gives for one prompt."""

    def __init__(self, root):
        self.root, self.tokens = root, torch.randint(3, 200, (70,)).tolist()
        write_model(root, format_=AWQ)
        tokens = torch.tensor(self.tokens)
        self.logits = [write_adapter(root, root / str(n), tokens)[-1:] for n in range(3)]

    def save(self, version, name):
        return edited_copy(self.root / str(version), self.root / name)

    def versions_in(self, logprobs):
        limit = engine.MODES["exact"][1]
        return [
            next((n for n, x in enumerate(self.logits) if engine.error(row, x[0]) < limit), None)
            for row in logprobs
        ]


@pytest.fixture(scope="module")
def trainer(tmp_path_factory):
    torch.manual_seed(0)
    return Trainer(tmp_path_factory.mktemp("model"))


def finish(llm):
    outputs = sorted(llm.wait_for_completion(), key=lambda output: int(output.request_id))
    return torch.cat([as_tensor(output.outputs[0].logprobs[:1]) for output in outputs])


def retrain_in_process(trainer):
    from vllm import SamplingParams

    llm, prompt = engine.start(trainer.root, FLOAT, **LORA), {"prompt_token_ids": trainer.tokens}

    def served(*requests):
        return trainer.versions_in(next_logprobs(llm, trainer.tokens, *requests))

    def enqueue(adapter, tokens=1):
        settings = SamplingParams(max_tokens=tokens, ignore_eos=True, logprobs=-1, detokenize=False)
        llm.enqueue([prompt], settings, lora_request=adapter, use_tqdm=False)

    mine = request_for(trainer.save(0, "mine"))
    assert served(mine) == [0]
    assert engine.generate(llm, [trainer.tokens], mine, max_tokens=1)[0].num_cached_tokens == 64

    llm.llm_engine.remove_lora(1)
    assert served(request_for(trainer.save(1, "mine"))) == [1]
    assert served(request_for(trainer.save(2, "mine"), load_inplace=True)) == [2]
    assert served(request_for(trainer.save(0, "mine"), 2)) == [0]  # And this evicts the first.
    assert served(request_for(trainer.save(1, "mine"))) == [1]

    enqueue(mine)
    llm.llm_engine.add_lora(request_for(trainer.save(2, "mine"), load_inplace=True))
    assert trainer.versions_in(finish(llm)) == [2]

    # A replacement in the middle of a prompt leaves blocks that belong to neither version.
    llm.reset_prefix_cache()
    llm.llm_engine.engine_core.engine_core.scheduler.max_num_scheduled_tokens = 8
    enqueue(mine)
    llm.llm_engine.step()
    llm.llm_engine.add_lora(request_for(trainer.save(0, "mine"), load_inplace=True))
    assert trainer.versions_in(finish(llm)) == [None]
    assert served(request_for(trainer.save(2, "mine"), load_inplace=True)) == [2]

    # There is room for one adapter. Requests that were accepted outlive their folders.
    waiting = [request_for(trainer.save(n, f"waiting{n}"), 10 + n) for n in range(3)]
    for adapter in waiting:
        enqueue(adapter)
        shutil.rmtree(adapter.lora_path)
    assert trainer.versions_in(finish(llm)) == [0, 1, 2]
    with pytest.raises(ValueError, match=r"No adapter found for .*waiting0"):
        served(waiting[0])
    assert served(waiting[2], mine) == [2, 2]


def test_in_process(trainer):
    in_fork(retrain_in_process, trainer)


async def retrain_behind_the_routes(trainer, client):
    from vllm import SamplingParams
    from vllm.entrypoints.openai.models.protocol import BaseModelPath
    from vllm.entrypoints.openai.models.serving import OpenAIServingModels
    from vllm.entrypoints.serve.lora import protocol
    from vllm.exceptions import VLLMValidationError

    models = OpenAIServingModels(client, [BaseModelPath("base", str(trainer.root))])

    async def load(folder, **options):
        body = {"lora_name": folder.name, "lora_path": str(folder)} | options
        response = await models.load_lora_adapter(protocol.LoadLoRAAdapterRequest(**body))
        return getattr(response, "error", None)

    async def served(name):
        settings = SamplingParams(max_tokens=1, logprobs=-1, detokenize=False)
        prompt, adapter = {"prompt_token_ids": trainer.tokens}, models.lora_requests[name]
        (output,) = [x async for x in client.generate(prompt, settings, name, lora_request=adapter)]
        return trainer.versions_in(as_tensor(output.outputs[0].logprobs))

    await load(trainer.save(0, "mine"))
    assert await served("mine") == [0]
    await models.unload_lora_adapter(protocol.UnloadLoRAAdapterRequest(lora_name="mine"))
    await load(trainer.save(1, "mine"))
    assert await served("mine") == [1]
    await load(trainer.save(2, "mine"), load_inplace=True)
    assert await served("mine") == [2]

    # Only the second rank can see this fault, and the first must keep its weights too.
    factor = "model.layers.1.mlp.up_proj.lora_B.weight"
    mine = edited_copy(
        trainer.root / "0", trainer.root / "mine", lambda each: each | {factor: each[factor][:9]}
    )
    error = await load(mine, load_inplace=True)
    assert error.code == 400
    assert "[9, 4] for lora_A and lora_B of model.layers.1.mlp.up_proj" in error.message
    await client.reset_prefix_cache()
    assert await served("mine") == [2]
    assert (await load(trainer.root / "nowhere")).code == 404
    error = await load(edited_copy(trainer.root / "0", trainer.root / "typed", r="4"))
    assert (error.code, 'adapter_config.json has "r": "4"' in error.message) == (400, True)

    await load(trainer.save(0, "other"))
    shutil.rmtree(mine)
    with pytest.raises(VLLMValidationError, match="No adapter found for"):
        await served("mine")
    with pytest.raises(Exception, match="lowbit does not support reload_weights"):
        await client.collective_rpc("reload_weights")
    assert await served("other") == [0]


def serve_on_two_ranks(trainer):
    from vllm import AsyncEngineArgs
    from vllm.v1.engine.async_llm import AsyncLLM

    async def run():
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "1"
        options = LORA | {"skip_tokenizer_init": True, "max_logprobs": -1}
        options |= {"quantization": "lowbit", "additional_config": {"lowbit": FLOAT}}
        arguments = AsyncEngineArgs(str(trainer.root), pipeline_parallel_size=2, **options)
        client = AsyncLLM.from_engine_args(arguments)
        try:
            await asyncio.wait_for(retrain_behind_the_routes(trainer, client), 300)
        finally:
            client.shutdown()

    asyncio.run(run())


def test_through_the_servers_handlers_on_two_ranks(trainer):
    in_fork(serve_on_two_ranks, trainer)
