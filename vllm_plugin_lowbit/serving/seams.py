"""Every change that lowbit makes to vLLM, in one table, and the installer that checks each.

A row's module is inside `serving/`. It is imported only when the row is installed, so a process
loads no more of vLLM than it needs. A row without `until` goes through a hook that vLLM offers.
"""

import enum
import importlib
import logging
from typing import Any

from vllm_plugin_lowbit.installation import version_of
from vllm_plugin_lowbit.serving.seam_kinds import (
    Addition,
    Assignment,
    Change,
    Flag,
    OnObjects,
    Overrides,
    Patch,
)

logger = logging.getLogger("vllm.lowbit")


class Process(enum.Enum):
    """An engine that runs inside its caller's process gets the rows of all its parts there."""

    ANY = "every process that loads the plugin"
    COMMAND = "the first process of `vllm serve`"
    FRONT_END = "the process that takes requests, by HTTP or through `LLM`"
    SERVER = "the HTTP server"
    ENGINE = "the engine, its workers and its front end"
    SCHEDULER = "the engine alone"
    WORKER = "a process that builds a model"


class When(enum.Flag):
    ALWAYS = 0
    CPU = enum.auto()
    ADAPTERS = enum.auto()
    DUMMY_WEIGHTS = enum.auto()
    IMAGES = enum.auto()
    MLX = enum.auto()
    POOLING = enum.auto()
    RECURRENT = enum.auto()
    SPARSE = enum.auto()

    @classmethod
    def of(cls, **facts: bool) -> "When":
        return cls(sum(cls[name.upper()].value for name, holds in facts.items() if holds))


class Seam:
    def __init__(
        self,
        module: str,
        purpose: str,
        *changes: Change,
        until: str | None = None,
        when: When = When.ALWAYS,
        required: bool = True,
    ) -> None:
        """`until` is what in vLLM would let it go. An answer or a guard rests on a required one."""
        self.module, self.purpose, self.changes = module, purpose, changes
        self.until, self.when, self.required = until, when, required
        self._was_tried = False

    def problem(self) -> str | None:
        try:
            module = importlib.import_module(f"{__package__}.{self.module}")
            for change in self.changes:
                change.check(module)
        except (AttributeError, ImportError, TypeError) as error:
            return f"{self.module} does not fit vLLM {version_of('vllm')}: {error}."
        return None

    def describe(self) -> dict[str, Any]:
        return {
            "module": self.module,
            "purpose": self.purpose,
            "targets": [change.target for change in self.changes],
            "when": (self.when.name or "").lower().replace("_", " ").replace("|", ", "),
            "required": self.required,
            "until": self.until,
            "problem": self.problem(),
        }

    def install(self) -> None:
        """All of its changes or none, and once."""
        if self._was_tried:
            return
        if (problem := self.problem()) and self.required:
            raise NotImplementedError(f"lowbit's {problem} Install a vLLM that lowbit supports.")
        self._was_tried = True
        if problem:
            logger.warning("lowbit's %s It goes without this: %s.", problem, self.purpose)
            return
        for change in self.changes:
            if isinstance(change, Assignment):  # The module itself has seen to the other kinds.
                change.apply(importlib.import_module(f"{__package__}.{self.module}"))


def install(process: Process, present: When = When.ALWAYS) -> None:
    for seam in SEAMS[process]:
        if seam.when in present:
            seam.install()


ARGUMENTS, CORE = "vllm.engine.arg_utils", "vllm.v1.engine.core"
LAYERS, MODELS = "vllm.model_executor.layers", "vllm.model_executor.models"
OPENAI, POOLING = "vllm.entrypoints.openai", "vllm.entrypoints.pooling"
RENDERER = "vllm.renderers.online_renderer:OnlineRenderer"

SEAMS = {
    Process.ANY: (
        Seam("config", "Adds the quantization method `lowbit`",
             Overrides(own="__init__ kv_cache_scheme"),
             Flag(f"{LAYERS}.attention.attention:kv_cache_scheme")),
        Seam("loader", "Stops at a tensor that is missing or unused", Overrides()),
        Seam("loading.file_loader", "Chooses and opens a model's files",
             Overrides(own="_weight_files"),
             Flag("vllm.model_executor.model_loader.default_loader:enable_weights_track")),
        Seam("setup.engine_config", "Finds and checks the model, and completes its config",
             Patch(f"{ARGUMENTS}:EngineArgs.create_engine_config"),
             Patch(f"{ARGUMENTS}:EngineArgs.create_model_config"),
             until="a quantization method may see an engine's arguments and its config"),
        Seam("setup.lone_file", "Lets `owner/repo:TAG` reach lowbit offline",
             Patch(f"{ARGUMENTS}:get_model_path"),
             until="vLLM looks a model up only as it makes the config", required=False),
        Seam("loading.tied_head", "Decides from the model's own files whether it stores a head",
             Patch("vllm.config.model:ModelConfig.maybe_untie_word_embeddings"),
             until="vLLM asks the loader"),
        Seam("server.flags", "Gives the flags safe defaults, and refuses unguarded front ends",
             Patch("vllm.utils.argparse_utils:FlexibleArgumentParser.parse_known_args"),
             Patch(f"{ARGUMENTS}:EngineArgs.from_cli_args"),
             Flag("vllm.entrypoints.serve.middleware.register:api_key"),
             Flag(f"{ARGUMENTS}:shutdown_timeout"),
             until="a quantization method may set a server's defaults"),
    ),
    Process.COMMAND: (
        Seam("server.engine_fork", "Forks the engine, so that vLLM is imported once",
             Patch("vllm.v1.engine.utils:CoreEngineProcManager.__init__", "start_engines"),
             Patch(f"{MODELS}.registry:_run_in_subprocess"),
             Patch("vllm.renderers.base:maybe_make_thread_pool"),
             until="vLLM lets the platform start processes", when=When.CPU, required=False),
    ),
    Process.FRONT_END: (
        Seam("cpu.platform", "Runs vLLM on a CPU", Overrides(own="runs_only_lowbit"),
             when=When.CPU),
        Seam("models.architectures", "Adds architectures to vLLM's registry"),
        Seam("models.roberta", "Reads RoBERTa's config as transformers now writes it", Overrides()),
        Seam("requests.checks", "Refuses a request that would end or hang the engine",
             Patch("vllm.v1.engine.input_processor:InputProcessor.process_inputs"),
             Patch("vllm.sampling_params:SamplingParams.from_optional"),
             Flag("vllm.sampling_params:_validate_structured_outputs"),
             until="vLLM checks its runners' limits itself"),
        Seam("chat.text_fields", "Gives a chat template the types that it takes, and a deadline",
             Patch("vllm.renderers.hf:safe_apply_chat_template"),
             until="vLLM finds those out, and renders where it can interrupt"),
        Seam("requests.long_texts", "Tokenizes only as much of a text as can be kept",
             Patch("vllm.renderers.base:BaseRenderer._tokenize_text_prompt"),
             Patch(f"{POOLING}.scoring.io_processor:CrossEncoderIOProcessor.render"),
             Patch(f"{POOLING}.scoring.io_processor:ScoringIOProcessor._validate_text_length"),
             Patch(f"{POOLING}.scoring.utils:_truncate_text_to_tokens"),
             until="vLLM or the tokenizer stops reading at the limit"),
        Seam("requests.media", "Fetches nothing from private addresses", Overrides(own="__init__")),
        Seam("requests.images", "Refuses images past a limit before any is decoded",
             Overrides(own="__init__ decode decoded media"),
             Patch("vllm.multimodal.processing:BaseProcessingInfo.validate_num_items"),
             Patch("vllm.renderers.base:BaseRenderer._process_multimodal"),
             until="vLLM counts pixels and tokens from the images' headers"),
        Seam("requests.embedding_prompt", "Gives an embedder's texts their prompt and their limits",
             Patch(f"{POOLING}.base.io_processor:PoolingIOProcessor.render"),
             Patch(f"{POOLING}.embed.io_processor:EmbedIOProcessor._get_request_factory_cohere_online",
                   "cohere_items"),
             until="vLLM reads `default_prompt_name`", when=When.POOLING),
        Seam("adapters.errors", "Tells whoever asked for an adapter why it is refused",
             Patch(f"{OPENAI}.models.serving:OpenAIServingModels.load_lora_adapter"),
             Patch("vllm.v1.engine.llm_engine:LLMEngine._register_lora"),
             Patch("vllm.v1.engine.llm_engine:LLMEngine.add_request"),
             until="vLLM passes a client's errors on from the engine", when=When.ADAPTERS),
        Seam("cpu.speculation.metrics", "Publishes the metrics on drafts",
             Overrides(),
             Patch("vllm.v1.metrics.loggers:StatLoggerManager.__init__", "start_metrics"),
             until="a platform may bring a speculator", when=When.CPU),
        Seam("server.start_failures", "Gives the cause when an engine cannot start",
             Patch("vllm.v1.engine.utils:wait_for_engine_startup"),
             until="vLLM's handshake carries an error", required=False),
        Seam("server.child_processes", "Ends the engine with its parent, or with a vital thread",
             Assignment(f"{CORE}:EngineCoreProc.run_engine_core"),
             Assignment("vllm.v1.engine.coordinator:DPCoordinatorProc.run_coordinator"),
             until="vLLM watches both"),
    ),
    Process.SERVER: (
        Seam("server.access", "Asks for the key on every route", Overrides()),
        Seam("server.middleware", "Adds the guards, and gives a refused stream its status",
             Patch("vllm.entrypoints.launchers.app:register_api_routers"),
             Patch("vllm.v1.engine.async_llm:AsyncLLM.generate"),
             until="vLLM guards every route, and checks a request before it starts a stream"),
        Seam("server.first_error", "Stops validating a large request at its first fault",
             Patch("pydantic:TypeAdapter.validate_python"),
             until="the lists in vLLM's requests have `fail_fast`"),
        Seam("server.life_cycle", "Tries the key's guard, lets answers finish, and reports a crash",
             Patch("vllm.entrypoints.launchers.api_server.entry:serve_http"),
             OnObjects("vllm.v1.engine.async_llm:AsyncLLM.shutdown"),
             until="vLLM has hooks for a server's start and end"),
        Seam("chat.requests", "Checks tools, keeps past calls, and drops a long chat's first turns",
             Patch(f"{RENDERER}.render_chat", "render_with_tools"),
             Patch(f"{RENDERER}.render_responses", "render_with_tools"),
             Patch(f"{RENDERER}.preprocess_chat"),
             until="a parser may change a request before it is rendered"),
        Seam("chat.readers", "Reads the calls and reasoning that no parser of vLLM's reads",
             Overrides(own="__init__ dialect finish_streaming thinking"),
             Flag("vllm.parser.abstract_parser:finish_streaming"),
             Flag("vllm.parser.abstract_parser:default_tool_strict_level"),
             Flag("vllm.parser.abstract_parser:get_structural_tag")),
        Seam("chat.gemma_values", "Keeps numbers from turning into strings in Gemma 4's calls",
             Flag("vllm.parser.engine.adapters:_parser_engine"),
             Flag("vllm.parser.engine.parser_engine:_arg_converter"),
             until="vLLM's parser does"),
        Seam("requests.truncation", "Leaves room to answer when a prompt is shortened",
             Patch(f"{OPENAI}.chat_completion.protocol:ChatCompletionRequest.build_tok_params"),
             Patch(f"{OPENAI}.completion.protocol:CompletionRequest.build_tok_params"),
             Patch(f"{OPENAI}.responses.protocol:ResponsesRequest.build_tok_params"),
             until="vLLM does"),
    ),
    Process.ENGINE: (
        Seam("models.architectures", "Adds architectures to a worker's registry"),
        Seam("models.mlx_images", "Finds the image processor that mlx-vlm names",
             when=When.MLX | When.IMAGES, required=False),
        Seam("server.loopback", "Keeps one host's ranks on loopback, as their ports take no key",
             Patch("torch.distributed:TCPStore.__init__", "open_store"),
             until="vLLM does so"),
        Seam("server.temporary_files", "Marks the sockets in TMPDIR, so that none is left behind",
             Patch("vllm.utils.network_utils:uuid4"),
             until="vLLM removes its files", required=False),
        Seam("requests.grammar_dead_end", "Blames the request whose grammar allows no token",
             Patch("vllm.v1.core.sched.scheduler:Scheduler.update_from_output"),
             until="vLLM gives a reason for a rejected token"),
        Seam("layers.weight_calls", "Refuses to save or replace weights, as packed ones are missed",
             Patch(f"{CORE}:EngineCore.collective_rpc"),
             Patch(f"{CORE}:EngineCore.save_sharded_state"),
             until="a quantization method can veto such calls"),
        Seam("loader", "Lets the server ask each worker what it has loaded",
             Addition("vllm.v1.worker.worker_base:WorkerBase.lowbit_summary"),
             until="a plugin may add a worker extension beside the user's"),
        Seam("cpu.scheduling.workers", "Lets the scheduler reach draft layers and prompt caches",
             Patch(f"{CORE}:EngineCore.__init__", "start_engine"),
             until="a platform may bring a speculator", when=When.CPU, required=False),
        Seam("dummy_loader", "Gives made-up weights the layers that real ones get", Overrides(),
             when=When.DUMMY_WEIGHTS),
        Seam("adapters.admission", "Loads an adapter before its request, and keys the cache by it",
             Patch(f"{CORE}:EngineCore.add_request"),
             Patch(f"{CORE}:EngineCore.add_lora"),
             Patch(f"{CORE}:EngineCore.remove_lora"),
             Flag("vllm.v1.core.kv_cache_utils:cache_salt"),
             until="vLLM does both", when=When.ADAPTERS),
        Seam("adapters.store", "Checks adapters, and keeps them while requests need them",
             Overrides(own="stage commit"),
             Patch("vllm.v1.worker.lora_model_runner_mixin:LRUCacheWorkerLoRAManager",
                   "make_store"),
             until="a quantization method may choose the class", when=When.ADAPTERS),
    ),
    Process.SCHEDULER: (
        Seam("cpu.scheduling.fair_scheduler", "Cuts prompts, so that no stream stalls",
             Overrides(releases={"_reserve_prefill_lookahead": "<0.36.dev0",
                                 "_clip_prefill_chunk_end": ">=0.36.dev0"})),
        Seam("cpu.scheduling.reusing_scheduler", "Reuses prompts on disk, and a hybrid's last turn",
             Overrides(own="meet_workers"),
             Flag("vllm.v1.core.sched.scheduler:mamba_partial_cache_hit"),
             Flag("vllm.v1.core.sched.scheduler:shared_prefix_boundary")),
        Seam("cpu.prompt_cache.index", "Follows the prefix cache, and puts blocks back into it",
             Overrides(),
             Flag("vllm.v1.core.block_pool:cached_block_hash_to_block"),
             Flag("vllm.v1.core.block_pool:_insert_block_hash"),
             until="a platform may add a tier to the prefix cache"),
        Seam("cpu.scheduling.scheduler", "Gives requests their drafts",
             Overrides(own="meet_workers"),
             Flag("vllm.v1.core.sched.scheduler:num_lookahead_tokens")),
    ),
    Process.WORKER: (
        Seam("layers.linear", "Runs linear layers", Overrides(own="__init__ cut_type"),
             Flag("vllm.model_executor.model_loader.utils:requires_device_loading")),
        Seam("layers.embedding", "Runs embeddings and heads", Overrides(own="__init__ is_borrowed"),
             Flag(f"{LAYERS}.vocab_parallel_embedding:use_fused_embedding")),
        Seam("layers.experts", "Runs experts", Overrides(own="__init__ mixture shared")),
        Seam("layers.host_experts", "Runs experts beside a GPU", Overrides(own="__init__ mixture")),
        Seam("layers.logits", "Gives logits in the right dtype, without forbidden tokens",
             Overrides(own="suppressed")),
        Seam("models.deepseek", "Loads the FP8 keys of DeepSeek's indexer",
             Overrides(own="cut_type")),
        Seam("models.gpt_oss", "Loads gpt-oss as the other families are loaded",
             OnObjects(f"{MODELS}.gpt_oss:GptOssForCausalLM.load_weights"),
             until="vLLM's code for it calls the weight loaders"),
        Seam("models.granite", "Finds the place of a Granite hybrid's quantized experts",
             Flag(f"{MODELS}.granitemoehybrid:GraniteMoeHybridModel.get_expert_mapping"),
             until="vLLM loads them as it does Granite's other experts"),
        Seam("models.routing", "Applies the correction of a router with a softmax",
             Flag("vllm.model_executor.layers.fused_moe.router.cpu_router:"
                  "CPURouter.use_grouped_topk"),
             until="vLLM's router for a CPU does"),
        Seam("models.llama4", "Gives Llama 4 the RoPE and the temperature that it is stored with",
             Flag(f"{MODELS}.llama4:Llama4Attention.rotary_emb"),
             Flag(f"{MODELS}.llama4:Llama4Attention.nope"),
             Flag(f"{MODELS}.llama4:attn_temperature_tuning"),
             until="vLLM leaves the rows of q and k in their order"),
        Seam("models.mistral", "Looks Ministral's attention temperature up in a table",
             OnObjects(f"{MODELS}.mistral:MistralAttention._get_llama_4_attn_scale"),
             Flag(f"{MODELS}.mistral:llama_4_scaling"),
             until="vLLM keeps such a table, and reads transformers' key"),
        Seam("models.mpnet", "Runs MPNet as a kind of BERT", Overrides(own="_is_protocol"),
             when=When.CPU | When.POOLING),
        Seam("cpu.worker", "Takes cores and memory",
             Overrides(own="guess_with_layers has_draft_layers move_blocks open_prompt_cache "
                           "plan_bytes transfer"), when=When.CPU),
        Seam("cpu.runner", "Runs the step plan, and checks drafts",
             Overrides(own="allow_drafts layers make_plan planned verifies_drafts"),
             Flag(f"{LAYERS}.linear:_cpu_skip_gemm_dispatch"),
             Flag("vllm.v1.worker.cpu.structured_outputs:mask_stride"), when=When.CPU),
        Seam("cpu.communicator", "Sums over ranks in one order", Overrides(), when=When.CPU),
        Seam("cpu.adapters", "Multiplies by adapters", Overrides(own="reading"), when=When.CPU),
        Seam("cpu.sampling.sampler", "Samples without sorting", Overrides(own="__init__"),
             when=When.CPU),
        Seam("cpu.sampling.logprobs", "Scores a prompt a few rows at a time",
             Overrides(), Assignment("vllm.v1.worker.cpu.logprob:CHUNK_SIZE"),
             until="vLLM sizes its chunks in bytes", when=When.CPU),
        Seam("cpu.attention.paged", "Runs attention",
             Overrides(own="block_shapes describe do_kv_cache_update"),
             Flag(f"{LAYERS}.attention.attention:do_kv_cache_update"), when=When.CPU),
        Seam("cpu.attention.encoder", "Runs an encoder's attention",
             Overrides(own="describe distance_biases"), when=When.CPU),
        Seam("cpu.attention.latent", "Runs latent attention",
             Overrides(own="__init__ attend begin_step record_logical_topk_ready"), when=When.CPU),
        Seam("layers.latent_heads", "Keeps latent attention's last matrix packed",
             Overrides(own="__init__"), when=When.CPU),
        Seam("cpu.attention.indexer", "Chooses the keys of sparse attention",
             Overrides(own="block_shapes"),
             Assignment(f"{MODELS}.deepseek_v2:Indexer", "LowbitIndexer"),
             until="the indexer is a pluggable layer", when=When.CPU | When.SPARSE),
        Seam("cpu.attention.recurrent", "Keeps a state for each sequence",
             Overrides(own="__init__ begin_step block_shapes describe is_recurrent keep_drafts "
                           "recur recurrences"), when=When.CPU | When.RECURRENT),
        Seam("cpu.attention.gated_delta", "Runs gated linear attention",
             Overrides(own="recurrences"), when=When.CPU | When.RECURRENT),
        Seam("cpu.attention.short_convolution", "Runs short convolutions",
             Overrides(own="recurrences"), when=When.CPU | When.RECURRENT),
        Seam("cpu.attention.mamba", "Runs Mamba-2",
             Overrides(own="recurrences"), when=When.CPU | When.RECURRENT),
        Seam("cpu.towers", "Runs the towers for images", Overrides(), when=When.CPU | When.IMAGES),
    ),
}  # fmt: skip
