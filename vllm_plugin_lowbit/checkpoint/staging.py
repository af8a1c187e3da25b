"""Makes a file or a folder appear whole or not at all."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path


def check_target(target: Path, force: bool, sources: Iterable[Path] = ()) -> None:
    """Not even `force` replaces what the result is made from."""
    for source in (*sources, Path.cwd()):
        places = source.resolve(), source.parent.resolve() / source.name  # It may be a link.
        if source.exists() and any(each.is_relative_to(target.resolve()) for each in places):
            raise FileExistsError(
                f"Writing to {target} would destroy {source}. Choose another name."
            )
    if os.path.lexists(target) and not force:
        raise FileExistsError(f"{target} exists already. Choose another name, or pass --force.")


@contextmanager
def staged(target: Path, force: bool) -> Iterator[Path]:
    """Yields a path on the same disk. What is written there takes the target's place at the end."""
    target = target.absolute()
    target.parent.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="lowbit-unfinished-", dir=target.parent))
    new, old = folder / "new", folder / "old"
    try:
        yield new
        flush(new)
        check_target(target, force)
        if os.path.lexists(target) and (new.is_dir() or target.is_dir()):
            target.rename(old)
        new.replace(target)
    finally:
        if os.path.lexists(old) and not os.path.lexists(target):
            old.rename(target)
        shutil.rmtree(folder)


def flush(path: Path) -> None:
    """So that a file, or all in a folder, survive a power cut."""
    for file in filter(Path.is_file, (path, *path.rglob("*"))):
        with file.open("rb") as stream:
            os.fsync(stream.fileno())


def share_like(model: Path, files: Iterable[Path]) -> None:
    """safetensors makes its files private whatever the umask, which would lock out a server."""
    for file in files:
        shutil.copymode(model, file)
