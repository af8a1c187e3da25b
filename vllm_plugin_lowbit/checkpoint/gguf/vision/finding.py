"""Which of the `mmproj` files beside a model is its own. Another model's would see wrongly."""

from pathlib import Path

from vllm_plugin_lowbit.checkpoint.gguf.companions import beside, letters, named_for
from vllm_plugin_lowbit.checkpoint.gguf.container import Container
from vllm_plugin_lowbit.checkpoint.gguf.model import GgufModel
from vllm_plugin_lowbit.checkpoint.gguf.vision.model import TOWERS
from vllm_plugin_lowbit.checkpoint.gguf.vision.tower import TowerKeys
from vllm_plugin_lowbit.formats import CheckpointError


def is_mmproj(file: str) -> bool:
    return "mmproj" in Path(file).name.lower()


def find_beside(model: GgufModel) -> tuple[Path | None, str | None]:
    """The file, or else perhaps why those that are there were passed over."""
    folder, files = beside(model.file.path, is_mmproj)
    if model.file.architecture not in TOWERS or not files:
        return None, None
    for name in named_for(model.file.path.name, is_mmproj, files):
        if _fits(folder / name, model):
            return folder / name, None
    return None, (
        f"{min(files)} does not seem to belong to {model.file.path.name}, which is therefore "
        "served without images. To use it, name it in lowbit's option 'mmproj'."
    )


def _fits(path: Path, model: GgufModel) -> bool:
    try:
        file = Container(path)
        keys = TowerKeys.parse(file, "clip.")
    except (CheckpointError, OSError):
        return False
    own, theirs = (letters(each.metadata.get("general.name", "")) for each in (file, model.file))
    is_namesake = own in theirs or theirs in own or bool(letters(path.name))
    kinds = [tower.kind for tower in TOWERS[model.file.architecture]]
    return is_namesake and keys.kind in kinds and keys.outputs == model.settings.hidden
