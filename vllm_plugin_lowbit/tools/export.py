"""`lowbit export`: a rounded model, a merged one or an adapter, in another tool's format."""

from collections import Counter
from pathlib import Path

from transformers import PreTrainedConfig

from vllm_plugin_lowbit.checkpoint.adapters.checks import Adapter
from vllm_plugin_lowbit.checkpoint.gguf.model import GgufModel
from vllm_plugin_lowbit.checkpoint.kinds import FolderCheckpoint
from vllm_plugin_lowbit.checkpoint.opening import open_adapter, open_checkpoint
from vllm_plugin_lowbit.checkpoint.staging import check_replaceable, check_target, staged
from vllm_plugin_lowbit.options import Options, Weights
from vllm_plugin_lowbit.tools import logger
from vllm_plugin_lowbit.tools.folder_export import FolderExport
from vllm_plugin_lowbit.tools.gguf_export import AdapterExport, MergedGgufExport


def export(
    model: str,
    out: Path,
    weights: Weights | None,
    head: Weights,
    adapter: Path | None,
    adapter_only: bool,
    force: bool,
) -> Counter[str]:
    """Returns how many matrices it wrote of each kind."""
    if adapter_only and (weights or head != "keep" or not adapter):
        raise ValueError("--adapter-only needs --adapter, and takes no --weights or --head.")
    sources = [Path(model).expanduser(), *filter(None, [adapter])]
    # A folder's own files too, but for an earlier export that lies among them.
    inside = [file for folder in sources for file in folder.glob("*.*") if file.is_file()]
    check_target(out, force, [*sources, *(file for file in inside if file.suffix != ".gguf")])
    if adapter and not adapter.exists():
        raise FileNotFoundError(f"{adapter} does not exist.")
    checkpoint = open_checkpoint(model)
    contents = checkpoint.read()
    check_target(out, force, checkpoint.files())
    check_replaceable(out, by_folder=not (adapter_only or isinstance(checkpoint, GgufModel)))
    if contents.warning:
        logger.warning(contents.warning)
    changes = _read_adapter(adapter, contents.config, not adapter_only) if adapter else None
    if head != "keep" and isinstance(checkpoint, GgufModel):
        raise ValueError("--head is for a folder. A GGUF keeps the type of its head.")
    if not changes and head == "keep" and not contents.format.stores_floats:
        raise ValueError(
            f"{model} is quantized already or is a GGUF, and lowbit serves it as it is. Without "
            "--adapter or --head, only a folder that is not quantized can be exported."
        )
    if not changes and weights == head == "keep":
        raise ValueError("--weights keep changes nothing, so it needs --adapter.")
    asked = weights or Options().weights
    if changes and adapter_only:
        job = AdapterExport(checkpoint, contents, changes).write
    elif changes and isinstance(checkpoint, GgufModel):
        job = MergedGgufExport(checkpoint, contents, changes, asked).write
    else:
        assert isinstance(checkpoint, FolderCheckpoint)
        if out.suffix == ".gguf":
            raise ValueError(
                f"{model} is exported as a folder of compressed-tensors, which {out} is no name "
                "for. To get a GGUF, start from the model's GGUF."
            )
        others = "keep" if changes and not weights else asked
        job = FolderExport(checkpoint.folder, contents, others, changes, asked, head).write
    if changes and weights == "int4":
        logger.warning("4 bits lose much of an adapter. Check the result with lowbit compare.")
    with staged(out, force) as path:
        return job(path)


def _read_adapter(path: Path, config: PreTrainedConfig, merges: bool) -> Adapter:
    try:
        files = open_adapter(path, config)
    except ValueError as error:
        raise ValueError(f"Cannot use the adapter {path}. {error}") from None
    if files.warning:
        logger.warning(files.warning)
    return Adapter(files.config, files.tensors, merges=merges)
