"""The time and the peak of memory that vLLM's worker takes to convert and pack a GGUF file.

python -m benchmarks.gguf_loading FILE.gguf
"""

import argparse
import os
import threading
import time
from pathlib import Path

os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"

from vllm import LLM

from vllm_plugin_lowbit.host import anonymous_bytes
from vllm_plugin_lowbit.serving.loader import StrictLoader


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path)
    file, load_model = parser.parse_args().file, StrictLoader.load_model

    def measured(*arguments: object, **options: object) -> object:
        sizes, is_done = [anonymous_bytes()], threading.Event()

        def watch() -> None:
            while not is_done.wait(0.02):
                sizes.append(anonymous_bytes())

        threading.Thread(target=watch, daemon=True).start()
        start = time.perf_counter()
        model = load_model(*arguments, **options)
        seconds, peak = time.perf_counter() - start, max(sizes) - sizes[0]
        is_done.set()
        size = file.stat().st_size
        print(f"{file.name}: {seconds:.1f} s, {peak / 1e6:.0f} MB for {size / 1e6:.0f} MB")
        return model

    StrictLoader.load_model = measured
    LLM(str(file), quantization="lowbit", skip_tokenizer_init=True, max_model_len=64)


if __name__ == "__main__":
    main()
