"""The models that Ollama has pulled. Its store is only read."""

import json
import os
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field

from vllm_plugin_lowbit.gateway.entry import Entry
from vllm_plugin_lowbit.tools import logger

SERVICE_STORE = Path("/usr/share/ollama/.ollama/models")
SAMPLING = ("temperature", "top_k", "top_p", "min_p", "seed", "stop")
PENALTIES = ("repeat_penalty", "presence_penalty", "frequency_penalty")
# Those that a request has too, with its names for them.
PARAMETERS = {name: name for name in (*SAMPLING, *PENALTIES)} | {"num_predict": "max_tokens"}
ABOUT_ITS_ENGINE = {"num_ctx", "num_keep", "num_batch", "num_thread", "num_gpu", "use_mmap"}


class _Layer(BaseModel):
    kind: str = Field(alias="mediaType")
    digest: Annotated[str, Field(pattern="^sha256[:-][0-9a-f]{64}$")]


class _Manifest(BaseModel):
    layers: list[_Layer]


def find(name: str) -> Entry | None:
    """`name` is [HOST/][OWNER/]MODEL[:TAG], in any case."""
    named = os.environ.get("OLLAMA_MODELS")
    for store in [Path(named)] if named else [Path.home() / ".ollama/models", SERVICE_STORE]:
        for manifest in sorted(store.glob("manifests/*/*/*/*")):
            if name.lower() in map(str.lower, names := _names_of(*manifest.parts[-4:])):
                try:
                    return _read(manifest, store, Entry("", [name], names))
                except (OSError, TypeError, ValueError) as error:
                    raise ValueError(f"Ollama's {name} cannot be served: {error}") from None
    return None


def _names_of(host: str, owner: str, model: str, tag: str) -> list[str]:
    name = f"{owner}/{model}".removeprefix("library/")
    if "ollama" not in host:  # Without its host, this would be the name of the hub's own files.
        name = f"{host}/{owner}/{model}"
    return [name, f"{name}:{tag}"] if tag == "latest" else [f"{name}:{tag}"]


def _read(manifest: Path, store: Path, entry: Entry) -> Entry:
    blobs = {
        layer.kind.rpartition(".")[2]: store.absolute() / "blobs" / layer.digest.replace(":", "-")
        for layer in _Manifest.model_validate_json(manifest.read_bytes()).layers
    }
    if "model" not in blobs or not blobs["model"].is_file():
        raise ValueError(f"{store} does not hold its GGUF. Pull it again.")
    if "adapter" in blobs:
        raise ValueError(
            f"it has an adapter. Serve {blobs['model']} with the flags --enable-lora "
            f"--lora-modules NAME={blobs['adapter']}"
        )
    entry.model = str(blobs["model"])
    if "projector" in blobs:
        entry.mmproj = str(blobs["projector"])
    if "system" in blobs:
        entry.system = blobs["system"].read_text("utf-8")
    if "messages" in blobs:
        entry.first_turns = list(json.loads(blobs["messages"].read_bytes()))
    given = dict(json.loads(blobs["params"].read_bytes())) if "params" in blobs else {}
    if given.get("num_predict", 0) < 0:  # No limit.
        del given["num_predict"]
    entry.chat_defaults = {PARAMETERS[key]: given[key] for key in given if key in PARAMETERS}
    if unread := sorted(given.keys() - PARAMETERS.keys() - ABOUT_ITS_ENGINE):
        logger.warning(
            "lowbit does not apply %s of Ollama's %s.", ", ".join(unread), entry.names[0]
        )
    return entry
