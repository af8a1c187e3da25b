"""Reading compiled kernels with the disassembler that comes with Triton."""

import re
import subprocess
from collections import Counter
from typing import NamedTuple

import triton


class Function(NamedTuple):
    architecture: str
    name: str
    stack_bytes: int
    instructions: Counter

    def has(self, pattern):
        return any(re.match(pattern, instruction) for instruction in self.instructions)

    @property
    def spills(self):
        return self.stack_bytes > 0 or self.has(r"(LDL|STL)\b")


def functions_in(file):
    usage, code = (_by_function(file, option) for option in ("-res-usage", "-sass"))
    return [
        Function(
            *key,
            int(re.search(r"STACK:(\d+)", usage[key])[1]),
            Counter(re.findall(r"\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]+)", text)),
        )
        for key, text in code.items()
    ]


def _by_function(file, option):
    tool = triton.knobs.nvidia.cuobjdump.path
    folder = triton.knobs.nvidia.nvdisasm.path.rpartition("/")[0]
    done = subprocess.run(
        [tool, option, file], env={"PATH": folder}, capture_output=True, text=True, check=True
    )
    found = {}
    for section in done.stdout.split("Fatbin elf code"):
        architecture = re.search(r"arch = (sm_\w+)", section)
        _, *parts = re.split(r"Function (?:: )?(\w+)", section)
        for name, text in zip(parts[::2], parts[1::2], strict=True):
            found[architecture and architecture[1], name] = text
    return found
