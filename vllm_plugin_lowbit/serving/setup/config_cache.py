"""Folders in vLLM's cache, for the config and the tokenizer that a GGUF file stands for."""

import hashlib
import tempfile
from collections.abc import Callable
from pathlib import Path

from vllm import envs

from vllm_plugin_lowbit.formats import CheckpointError

SEAL = "checksum"  # Of the folder's other files. It is written last.


def cached_folder(contents: object, write: Callable[[Path], object]) -> str:
    """A folder that is named by all that goes into it, and is written again unless it is whole."""
    digest = hashlib.sha256(repr((SEAL, contents)).encode()).hexdigest()[:16]
    folder = Path(envs.VLLM_CACHE_ROOT).absolute() / "lowbit" / digest
    try:
        if not _is_whole(folder):
            _fill(folder, write)
    except CheckpointError:
        raise
    except Exception as error:  # On a full disk, the tokenizers library raises nothing narrower.
        raise OSError(
            f"lowbit cannot keep the file's config and tokenizer in {folder} ({error}). Set "
            "VLLM_CACHE_ROOT to a folder that this user can write to, on a disk that has room."
        ) from error
    return str(folder)


def _listing(folder: Path, names: list[Path]) -> bytes:
    lines = (f"{hashlib.sha256((folder / n).read_bytes()).hexdigest()} {n}\n" for n in names)
    return "".join(lines).encode()


def _is_whole(folder: Path) -> bool:
    try:
        seal = (folder / SEAL).read_bytes()
        names = [Path(line.partition(" ")[2]) for line in seal.decode().splitlines()]
        return bool(names) and seal == _listing(folder, names)
    except (OSError, ValueError):
        return False


def _fill(folder: Path, write: Callable[[Path], object]) -> None:
    """Each file is replaced in one step, since another process may be reading it."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as name:
        draft = Path(name)
        write(draft)
        names = sorted(path.relative_to(draft) for path in draft.rglob("*") if path.is_file())
        (draft / SEAL).write_bytes(_listing(draft, names))
        for each in (*names, Path(SEAL)):
            (folder / each).parent.mkdir(parents=True, exist_ok=True)
            (draft / each).replace(folder / each)
