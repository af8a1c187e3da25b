"""Prints what a new release of vLLM changes of all that the package relies on.

    python -m maintenance.next_vllm NEW [OLD]

Each is a wheel, or a folder that holds `vllm`. OLD is the installed release unless it is given.
"""

import argparse
import difflib
import gc
import re
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

import vllm_plugin_lowbit
from maintenance.next_vllm.release import Function, Name, Release, parameters_of, words_in
from maintenance.next_vllm.reliance import Reliance, Source
from vllm_plugin_lowbit.serving.seams import SEAMS

RARE = 10  # A word that stands in no more modules means the same thing in all of them.
CPU_BRANCH = re.compile(r"is_cpu\(\)|CpuArchEnum|device_type [=!]= ['\"]cpu")


class Comparison:
    def __init__(self, old: Release, new: Release, package: Path) -> None:
        self._old, self._new, self._source = old, new, Source(package)
        seams = (seam for rows in SEAMS.values() for seam in rows)
        targets = [change.target for seam in seams for change in seam.changes]
        self._relied = Reliance(self._source, old, targets)
        self._changed = {module for module, _ in new.sources.items() - old.sources.items()}

    def gone(self) -> Iterator[str]:
        for name in sorted(self._relied.used):
            if not self._new.find(*name):
                yield str(name)

    def texts(self) -> Iterator[str]:
        old, new = ("\n".join(release.sources.values()) for release in (self._old, self._new))
        # Far shorter than a release, and so quicker to search.
        removed = "\n".join(set(old.split("\n")) - set(new.split("\n")))
        for text in sorted(self._source.texts):
            is_touched = any(line in removed for line in text.split("\n"))
            if is_touched and text not in new and text in old:
                yield repr(text)

    def signatures(self) -> Iterator[str]:
        for name, moved in self._still_there(self._relied.used):
            old, new = self._old.node(name), self._new.node(moved)
            if isinstance(old, Function) and isinstance(new, Function):
                before, after = parameters_of(old), parameters_of(new)
                if before != after:
                    yield f"{name}\n    - {before}\n    + {after}"

    def readers(self) -> Iterator[str]:
        """Far from what we use, only a rare word is likely to mean what we mean by it."""
        old, new = self._old, self._new
        telling = {word for word in self._source.given if "_" in word.strip("_")}
        rare = set(filter(self._is_rare, telling))
        near = {name.module for name in self._relied.used}
        for module in sorted(self._changed & old.sources.keys()):
            watched = (telling if module in near else rare) & old.words[module]
            for name in old.functions(module) if watched else ():
                if old.text(name) == new.text(name) or not watched & words_in(old.text(name)):
                    continue
                left = words_in(" ".join(new.code(name))) if new.node(name) else new.words[module]
                if lost := watched & words_in(" ".join(old.code(name))) - left:
                    yield f"{name} no longer has {', '.join(sorted(lost))}"

    def cpu_branches(self) -> Iterator[str]:
        """Our platform extends vLLM's own for a CPU, so it takes them, but lacks their kernels."""
        new = self._new
        for module in sorted(self._changed):
            for name in new.functions(module) if CPU_BRANCH.search(new.sources[module]) else ():
                if CPU_BRANCH.search(new.text(name)):
                    added = sorted(set(new.code(name)) - set(self._old.code(name)))
                    yield from (
                        f"{name}\n    + {line}" for line in filter(CPU_BRANCH.search, added)
                    )

    def replaced_bodies(self) -> Iterator[str]:
        return self._edits(self._relied.replaced)

    def callers_bodies(self) -> Iterator[str]:
        """A common name is looked for only beside its definition."""
        old, callers = self._old, set()
        for target in self._relied.replaced:
            word = target.path.rpartition(".")[2]
            modules, call = {target.module}, re.compile(rf"(?<![\w.])(self\.|cls\.)?{word}\(")
            if self._is_rare(word):
                modules = {module for module, words in old.words.items() if word in words}
                call = re.compile(rf"\b{word}\b")
            for module in modules & self._changed:
                callers |= {name for name in old.functions(module) if call.search(old.text(name))}
        return self._edits(callers - self._relied.replaced)

    def used_bodies(self) -> Iterator[str]:
        edits = self._edits(self._relied.used - self._relied.replaced)
        return (edit.partition("\n")[0] for edit in edits)

    def _is_rare(self, word: str) -> bool:
        return 0 < self._old.spread[word] <= RARE

    def _still_there(self, names: set[Name]) -> Iterator[tuple[Name, Name]]:
        for name in sorted(names):
            if moved := self._new.find(*name):
                yield name, moved

    def _edits(self, names: set[Name]) -> Iterator[str]:
        for name, moved in self._still_there(names):
            lines = list(difflib.unified_diff(self._old.code(name), self._new.code(moved), n=0))
            if edits := [f"{line[0]} {line[1:]}" for line in lines[2:] if line[0] != "@"]:
                yield "\n    ".join([str(name), *edits])


def report(old: Release, new: Release, package: Path) -> dict[str, list[str]]:
    comparison = Comparison(old, new, package)
    sections = {
        "Names that are gone": comparison.gone(),
        "Texts that are gone": comparison.texts(),
        "Signatures that changed": comparison.signatures(),
        "Code that stopped reading what lowbit sets": comparison.readers(),
        "New branches for a CPU": comparison.cpu_branches(),
        "Bodies that lowbit patches or overrides": comparison.replaced_bodies(),
        "Bodies of their callers": comparison.callers_bodies(),
        "Other bodies that lowbit may call": comparison.used_bodies(),
    }
    gc.disable()  # It would go through millions of nodes again and again.
    try:
        return {title: list(findings) for title, findings in sections.items()}
    finally:
        gc.enable()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("new", type=Path)
    parser.add_argument("old", type=Path, nargs="?")
    arguments = parser.parse_args()
    old = arguments.old or Path(metadata.distribution("vllm").locate_file(""))
    try:
        releases = Release(old), Release(arguments.new)
    except ValueError as error:
        parser.error(str(error))
    for title, findings in report(*releases, Path(vllm_plugin_lowbit.__file__).parent).items():
        print(f"\n## {title} ({len(findings)})\n", *findings, sep="\n")


if __name__ == "__main__":
    main()
