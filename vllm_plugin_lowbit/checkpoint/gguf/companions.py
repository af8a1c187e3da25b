"""Which of the files beside a model go with it, as far as their names tell."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path

TYPE = r"b?fp?16|fp?32|i?q\d(?:_[a-z0-9]{1,3})*"
SAYS_NOTHING = re.compile(rf"(?<![a-z0-9])(?:mmproj|mtp|assistant|model|gguf|{TYPE})(?![a-z0-9])")
NAMES_A_TYPE = re.compile(rf"(?<![a-z0-9])(?:{TYPE}|mxfp4|nvfp4|tq\d)(?![a-z0-9])")
PREFERRED = ("q8_0", "f16")  # The first is the fastest, and loses little.

IsOfKind = Callable[[str], bool]


def letters(name: object) -> str:
    """Those that tell which model is meant."""
    return re.sub(r"[\W_]", "", SAYS_NOTHING.sub("", str(name).lower().replace("_mmproj", ".")))


def named_for(model: str, is_of_kind: IsOfKind, files: Iterable[str]) -> list[str]:
    """Those whose names say no more than the model's does, with the likeliest first."""

    def rank(file: str) -> tuple:
        return -len(letters(Path(file).name)), [kind not in file.lower() for kind in PREFERRED]

    of_kind = (file for file in sorted(files) if file.endswith(".gguf") and is_of_kind(file))
    return sorted((f for f in of_kind if letters(Path(f).name) in letters(model)), key=rank)


def beside(model: Path, is_of_kind: IsOfKind) -> tuple[Path, list[str]]:
    """A folder, and the files of that kind in it."""

    def files_in(folder: Path) -> list[str]:
        files = (*folder.glob("*.gguf"), *folder.glob("[Mm][Tt][Pp]/*.gguf"))
        return list(filter(is_of_kind, (file.relative_to(folder).as_posix() for file in files)))

    folder = model.absolute().parent
    if not files_in(folder) and NAMES_A_TYPE.search(folder.name.lower()):
        folder = folder.parent  # Repositories keep a split model one folder down.
    return folder, files_in(folder)
