"""Which of the `mmproj` files beside a model is its own. Another model's would see wrongly."""

import re
from collections.abc import Iterable
from pathlib import Path

from vllm_plugin_lowbit.checkpoint.gguf.container import Container
from vllm_plugin_lowbit.checkpoint.gguf.model import GgufModel
from vllm_plugin_lowbit.checkpoint.gguf.vision.model import TOWERS
from vllm_plugin_lowbit.checkpoint.gguf.vision.tower import TowerKeys
from vllm_plugin_lowbit.formats import CheckpointError

TYPE = r"b?fp?16|fp?32|i?q\d(?:_[a-z0-9]{1,3})*"
SAYS_NOTHING = re.compile(rf"(?<![a-z0-9])(?:mmproj|model|gguf|{TYPE})(?![a-z0-9])")
NAMES_A_TYPE = re.compile(rf"(?<![a-z0-9])(?:{TYPE}|mxfp4|nvfp4|tq\d)(?![a-z0-9])")
PREFERRED = ("q8_0", "f16")  # The first is the fastest, and a tower loses little in 8 bits.


def _letters(name: object) -> str:
    return re.sub(r"[\W_]", "", SAYS_NOTHING.sub("", str(name).lower().replace("_mmproj", ".")))


def named_for(model: str, files: Iterable[str]) -> list[str]:
    """Those whose names say no more than the model's does, with the likeliest first."""

    def rank(file: str) -> tuple:
        return -len(_letters(Path(file).name)), [kind not in file.lower() for kind in PREFERRED]

    towers = (file for file in sorted(files) if is_mmproj(file))
    return sorted((f for f in towers if _letters(Path(f).name) in _letters(model)), key=rank)


def is_mmproj(file: str) -> bool:
    return "mmproj" in Path(file).name.lower() and file.endswith(".gguf")


def find_beside(model: GgufModel) -> tuple[Path | None, str | None]:
    """The file, or else perhaps why those that are there were passed over."""
    folder = model.file.path.absolute().parent
    files = _mmproj_files_in(folder)
    if not files and NAMES_A_TYPE.search(folder.name.lower()):  # Where repositories keep a split.
        folder = folder.parent
        files = _mmproj_files_in(folder)
    if model.file.architecture not in TOWERS or not files:
        return None, None
    for name in named_for(model.file.path.name, files):
        if _fits(folder / name, model):
            return folder / name, None
    return None, (
        f"{min(files)} does not seem to belong to {model.file.path.name}, which is therefore "
        "served without images. To use it, name it in lowbit's option 'mmproj'."
    )


def _mmproj_files_in(folder: Path) -> list[str]:
    return [file.name for file in folder.glob("*.gguf") if is_mmproj(file.name)]


def _fits(path: Path, model: GgufModel) -> bool:
    try:
        file = Container(path)
        keys = TowerKeys.parse(file, "clip.")
    except (CheckpointError, OSError):
        return False
    own, theirs = (_letters(each.metadata.get("general.name", "")) for each in (file, model.file))
    is_namesake = own in theirs or theirs in own or bool(_letters(path.name))
    kinds = [tower.kind for tower in TOWERS[model.file.architecture]]
    return is_namesake and keys.kind in kinds and keys.outputs == model.settings.hidden
