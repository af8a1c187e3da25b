"""vLLM's real CUDA platform, with tensors on the CPU and lowbit's kernels on the emulator."""

import subprocess
from importlib.metadata import distribution

from tests.support.building import ROOT

DRIVER = ROOT / "build" / "rehearsal" / "libcuda.so.1"


def variables(capability):
    """They come on top of the emulator's."""
    _build_driver()
    return {"LOWBIT_REHEARSAL": str(capability), "CUDA_VISIBLE_DEVICES": ""}


def _build_driver():
    """vLLM's libraries load only if a driver has these functions. Each answers "no device"."""
    libraries = [str(file.locate()) for file in distribution("vllm").files if file.suffix == ".so"]
    listing = subprocess.check_output(["nm", "-D", "-u", "-j", *libraries], text=True)
    names = {name for name in listing.split() if name[:2] == "cu" and name[2].isupper()}
    source = "".join(f"int {name}() {{ return 100; }}\n" for name in sorted(names))
    DRIVER.parent.mkdir(parents=True, exist_ok=True)
    command = ["cc", "-shared", "-fPIC", "-xc", "-", f"-Wl,-soname,{DRIVER.name}", "-o", DRIVER]
    subprocess.run(command, input=source, text=True, check=True)
