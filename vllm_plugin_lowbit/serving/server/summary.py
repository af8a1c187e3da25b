"""The lines with which a server says that it is ready."""

import asyncio
import contextlib
import socket
import time
from argparse import Namespace

import psutil
from fastapi import FastAPI
from vllm.config import VllmConfig

from vllm_plugin_lowbit import installation
from vllm_plugin_lowbit.host import release_freed_memory, size_text
from vllm_plugin_lowbit.serving.log_lines import logger
from vllm_plugin_lowbit.serving.ownership import notes_on
from vllm_plugin_lowbit.serving.server.access import listens_on_loopback
from vllm_plugin_lowbit.text import printable

POLL_SECONDS = 0.02
IS_PRIVATE = "lowbit_is_private"  # Among the flags of a server that clients do not reach directly.


async def announce(app: FastAPI, listener: socket.socket) -> None:
    engine, flags = app.state.engine_client, app.state.args
    config = engine.vllm_config
    if config.parallel_config._api_process_rank > 0:
        return
    ranks = await engine.collective_rpc("lowbit_summary")
    weights = sum(size for _, size, _ in ranks)
    shared = f", in each of {len(ranks)} ranks" if len(ranks) > 1 else ""
    release_freed_memory()
    rows = {
        "Model": " or ".join(flags.served_model_name or [flags.model]),
        "Format": ranks[0][0] + shared,
        "Context": _context(config),
        "Memory": f"{size_text(weights)} of matrices; {size_text(_held_bytes())} of RAM in all",
    }
    if all(drafts for _, _, drafts in ranks):
        rows["Drafts"] = ranks[0][2]
    if config.model_config.runner_type == "generate":
        defaults = {"temperature": 1} | config.model_config.get_diff_sampling_param()
        rows["Sampling"] = ", ".join(f"{name} {value}" for name, value in defaults.items())
        rows["Tools"] = _tools(config, flags)
        rows["Reasoning"] = _parser(flags.structured_outputs_config.reasoning_parser)
    if installation.is_untested_vllm():
        rows["Untested"] = f"vLLM {installation.version_of('vllm')}, so answers may be wrong"
    if config.model_config.is_multimodal_model and not config.model_config.allowed_media_domains:
        rows["Media"] = "URLs of public hosts only; --allowed-media-domains names others"
    if not hasattr(flags, IS_PRIVATE):
        rows |= ways_in(flags, listener)
    while not app.state.server.started:
        await asyncio.sleep(POLL_SECONDS)
    say_ready(rows)


def say_ready(rows: dict[str, str]) -> None:
    seconds = time.time() - psutil.Process().create_time()
    lines = (f"  {name:<10} {printable(text)}" for name, text in rows.items())
    logger.info("lowbit: ready after %.0f s.\n%s", seconds, "\n".join(lines))


def _context(config: VllmConfig) -> str:
    text = f"{config.model_config.max_model_len:,} tokens"
    if tokens := config.cache_config.kv_cache_size_tokens:
        text += f"; the KV cache has room for {tokens:,}"
    return text


def _tools(config: VllmConfig, flags: Namespace) -> str:
    obstacle = notes_on(config.model_config).obstacle_to_tools
    return f"none: {obstacle.partition('. ')[0]}" if obstacle else _parser(flags.tool_call_parser)


def ways_in(flags: Namespace, listener: socket.socket) -> dict[str, str]:
    """The doors that are closed, each with the flag that opens it, and the address."""
    rows = {}
    if listens_on_loopback(flags):
        rows["Clients"] = "this machine only; --host 0.0.0.0 with VLLM_API_KEY lets in others"
    if not flags.allowed_origins:
        rows["Pages"] = "local web pages only; --allowed-origins names others"
    return rows | {"Address": _address(listener, flags)}


def _parser(name: str | None) -> str:
    if name == installation.NAME:
        return "read by lowbit, as the chat template writes it"
    return f"read by vLLM's parser {name}" if name else "none"


def _held_bytes() -> int:
    """A page that the processes share counts once."""
    first, total = psutil.Process(), 0
    for process in (first, *first.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total


def _address(listener: socket.socket, flags: Namespace) -> str:
    if listener.family == socket.AF_UNIX:
        return f"unix:{listener.getsockname()}"
    host, port = listener.getsockname()[:2]
    scheme = "https" if flags.ssl_keyfile and flags.ssl_certfile else "http"
    return f"{scheme}://{f'[{host}]' if ':' in host else host}:{port}"
