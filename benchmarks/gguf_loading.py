"""The time and the peak of memory that vLLM's worker takes to convert and pack a model.

python -m benchmarks.gguf_loading FILE_OR_FOLDER [--weight-cache FOLDER]
"""

import argparse
import os
import threading
import time
from collections import Counter
from pathlib import Path

os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"

from vllm import LLM
from vllm.model_executor.model_loader import base_loader

from vllm_plugin_lowbit.host import anonymous_bytes
from vllm_plugin_lowbit.kernels.cpu.library import native
from vllm_plugin_lowbit.serving.loader import StrictLoader

seconds: Counter[str] = Counter()


def time_calls(owner: object, name: str, label: str) -> None:
    function = getattr(owner, name)

    def timed(*arguments: object, **options: object) -> object:
        start = time.perf_counter()
        result = function(*arguments, **options)
        seconds[label] += time.perf_counter() - start
        return result

    setattr(owner, name, timed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("--weight-cache")
    arguments = parser.parse_args()
    model, load_model = arguments.model, StrictLoader.load_model
    size = sum(file.stat().st_size for file in [*model.glob("*.safetensors")] or [model])

    def measured(*arguments: object, **options: object) -> object:
        sizes, is_done = [anonymous_bytes()], threading.Event()

        def watch() -> None:
            while not is_done.wait(0.1):
                sizes.append(anonymous_bytes())

        threading.Thread(target=watch, daemon=True).start()
        loaded = load_model(*arguments, **options)
        is_done.set()
        peak = max(*sizes, anonymous_bytes()) - sizes[0]
        print(
            f"{model.name}: {seconds['all']:.2f} s ({size / 1e6 / seconds['all']:.0f} MB/s), of "
            f"which the system took {seconds['pages']:.2f} s to hand out new pages; "
            f"{peak / 1e6:.0f} MB for {size / 1e6:.0f} MB"
        )
        return loaded

    StrictLoader.load_model = measured
    time_calls(StrictLoader, "load_weights", "all")
    time_calls(base_loader, "process_weights_after_loading", "all")
    time_calls(native, "touch_pages", "pages")
    options = {"additional_config": {"lowbit": {"weight_cache": arguments.weight_cache}}}
    LLM(str(model), quantization="lowbit", skip_tokenizer_init=True, max_model_len=64, **options)


if __name__ == "__main__":
    main()
