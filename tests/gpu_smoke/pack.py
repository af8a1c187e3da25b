"""`make gpu-pack`: the engine in small pieces, for a machine with only torch and no network.

python -m tests.gpu_smoke.pack PYTHON    (a Python here, of that machine's version)
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PIECES, UNPACKED = ROOT / "build" / "gpu-pack", ROOT / "build" / "gpu-site"
PIECE_BYTES = 40 << 20  # With the checkout and the CUDA library, one stays under 64 MiB.
# What must match the machine's own torch, and what only images and sound need.
LEFT_OUT = ("torch", "torchaudio", "torchcodec", "torchvision", "opencv-python-headless")
UNUSED = ("bin", "vllm/vllm-rs", "vllm/third_party/deep_gemm", "pycountry/locales")


def pack(python):
    with tempfile.TemporaryDirectory() as folder:
        site, excludes = Path(folder, "site"), Path(folder, "excludes.txt")
        excludes.write_text((ROOT / "cpu-excludes.txt").read_text() + "\n".join(LEFT_OUT))
        install = [Path(sys.executable).with_name("uv"), "pip", "install", "--python", python]
        install += ["--target", site, "--excludes", excludes, ROOT, "pytest", "pytest-xdist"]
        subprocess.run(install, env=os.environ | {"LOWBIT_CUDA": "0"}, check=True)
        shutil.rmtree(PIECES, ignore_errors=True)
        PIECES.mkdir(parents=True)
        archive, unused = Path(folder, "site.tar.xz"), [f"--exclude=./{name}" for name in UNUSED]
        tar = ["tar", "-I", "xz -3 -T0", *unused, "-cf", archive, "-C", site, "."]
        subprocess.run(tar, check=True)
        subprocess.run(["split", "-d", "-b", str(PIECE_BYTES), archive, f"{PIECES}/"], check=True)
    pieces = sorted(PIECES.iterdir())
    for piece in pieces:
        print(piece.rename(piece.with_name(f"{piece.name}-of-{len(pieces):02}")).relative_to(ROOT))


def unpack():
    """The checkout's sources run, not the packed ones. So it gets their native library."""
    pieces = sorted(PIECES.glob("*-of-*"))
    if not pieces or len(pieces) != int(pieces[0].name.rpartition("-")[2]):
        sys.exit(f"vLLM is not installed, and {PIECES} lacks pieces that `make gpu-pack` writes.")
    if not UNPACKED.exists():
        with tempfile.TemporaryDirectory(dir=UNPACKED.parent) as folder:
            archive = Path(folder, "site.tar.xz")
            archive.write_bytes(b"".join(piece.read_bytes() for piece in pieces))
            shutil.unpack_archive(archive, Path(folder, "site"))
            Path(folder, "site").rename(UNPACKED)
    for library in UNPACKED.glob("vllm_plugin_lowbit/_cpu*.so"):
        shutil.copy(library, ROOT / "vllm_plugin_lowbit")
    return UNPACKED


if __name__ == "__main__":
    pack(sys.argv[1])
