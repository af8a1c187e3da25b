"""Makes a file or a folder appear whole or not at all, and never in the place of a user's own."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

MANIFEST = ".lowbit-export"  # Lists what an export wrote into its folder, and so may replace.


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


def check_replaceable(target: Path, by_folder: bool) -> None:
    if not os.path.lexists(target):
        return
    if target.is_symlink():
        problem = "is a link"
    elif not by_folder:
        problem = "" if target.is_file() else "is not a regular file, but the export is one"
    elif not target.is_dir():
        problem = "is not a folder, but the export is one"
    else:
        manifest = target / MANIFEST
        ours = {MANIFEST, *manifest.read_text().splitlines()} if manifest.is_file() else set()
        other = next((name for name in _names_below(target) if name not in ours), None)
        problem = f"holds {other}, which is not known to be of an export" if other else ""
    if problem:
        raise FileExistsError(
            f"{target} {problem}. Not even --force replaces that. Remove it, or choose another "
            "name."
        )


@contextmanager
def staged(target: Path, force: bool) -> Iterator[Path]:
    """Yields a path on the same disk. What is written there takes the target's place at the end."""
    target = target.absolute()
    with writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix="lowbit-unfinished-", dir=target.parent))
    new, old = folder / "new", folder / "old"
    try:
        with writing(target):
            yield new
            if new.is_dir():
                (new / MANIFEST).write_text("\n".join(sorted(_names_below(new))))
            flush(new)
        check_target(target, force)
        check_replaceable(target, new.is_dir())
        if target.is_dir():
            target.rename(old)
        new.replace(target)
        sync(target.parent)
    finally:
        if os.path.lexists(old) and not os.path.lexists(target):
            old.rename(target)
        shutil.rmtree(folder)


@contextmanager
def writing(target: Path) -> Iterator[None]:
    """The error of a full disk names no file."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise OSError(f"Could not write {target}: {error}") from error
    except RuntimeError as error:
        if "iostream error" not in f"{error} {error.__context__}":  # All that torch.save says.
            raise
        raise OSError(f"Could not write {target}: the disk may be full.") from error


def flush(path: Path) -> None:
    """So that a file, or all in a folder, survive a power cut."""
    for each in (*path.rglob("*"), path):
        sync(each)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # Some network file systems cannot do it for a folder.
            raise
    finally:
        os.close(descriptor)


def share_like(model: Path, files: Iterable[Path]) -> None:
    """safetensors makes its files private whatever the umask, which would lock out a server."""
    for file in files:
        shutil.copymode(model, file)


def _names_below(folder: Path) -> Iterator[str]:
    return (str(each.relative_to(folder)) for each in folder.rglob("*"))
