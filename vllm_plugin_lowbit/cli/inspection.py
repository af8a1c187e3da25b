"""`lowbit inspect`: what is this model, and will it fit?"""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table

from vllm_plugin_lowbit.checkpoint.opening import open_checkpoint
from vllm_plugin_lowbit.checkpoint.text_files import TOKENIZER_FILES, check_text_files
from vllm_plugin_lowbit.cli import geometry
from vllm_plugin_lowbit.cli.memory import free_bytes
from vllm_plugin_lowbit.cli.messages import plain_console
from vllm_plugin_lowbit.cli.survey import Survey
from vllm_plugin_lowbit.host import size_text
from vllm_plugin_lowbit.kernels.backends import device_or_default
from vllm_plugin_lowbit.options import Weights
from vllm_plugin_lowbit.text import printable


def inspect(model: str, weights: Weights, as_json: bool) -> int:
    report = _report(model, weights)
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        _print(report)
    return 0


def _report(model: str, weights: Weights) -> dict[str, Any]:
    device = device_or_default()
    free = free_bytes(device)
    contents = open_checkpoint(model).read()
    check_text_files(Path(contents.config.name_or_path or model), TOKENIZER_FILES)
    survey, config = Survey(contents, device, weights), contents.config.get_text_config()
    state_bytes = geometry.state_bytes_a_sequence(config)
    survey.run()
    groups = sorted(survey.groups.values(), key=lambda group: -group.bytes)
    total = sum(group.bytes for group in groups)
    return {
        "model_type": contents.config.model_type,
        "format": contents.format.quant_method,
        "note": contents.warning,
        "device": device.type,
        "layer_groups": [
            asdict(group) | {"bits_per_weight": round(8 * group.bytes / group.weights, 2)}
            for group in groups
        ],
        "weight_bytes": total,
        "total_bytes": total + geometry.server_bytes(config) if device.type == "cpu" else None,
        "cache_bytes_per_1000_tokens": 1000 * geometry.cache_bytes_a_token(config),
        "state_bytes_per_sequence": state_bytes,
        "free_bytes": free,
        "fits": total < free,
        "tensor_parallel_sizes": geometry.tensor_parallel_sizes(config),
    }


def _total_lines(report: dict[str, Any]) -> list[str]:
    if (total := report["total_bytes"]) is None:
        return []
    verdict = "" if total < report["free_bytes"] else " That is more than is free."
    return [f"Total: about {size_text(total)} for a server, and then the cache in use.{verdict}"]


def _print(report: dict[str, Any]) -> None:
    table = Table("Layers", "Count", "Scheme", "Bits", "Memory", "Kernel", box=box.SIMPLE_HEAD)
    table.columns[0].overflow = "fold"
    for group in report["layer_groups"]:
        cells = [group[key] for key in ("layers", "count", "scheme", "bits_per_weight")]
        table.add_row(*map(printable, [*cells, size_text(group["bytes"]), group["kernel"]]))
    verdict = "They fit" if report["fits"] else "They do not fit"
    state = report["state_bytes_per_sequence"]
    lines = [
        f"Weights: {size_text(report['weight_bytes'])}. {verdict} in the "
        f"{size_text(report['free_bytes'])} that is free on {report['device']}.",
        f"Cache: {size_text(report['cache_bytes_per_1000_tokens'])} per 1,000 tokens"
        + (f", and {size_text(state)} of state per sequence." if state else "."),
        *_total_lines(report),
        f"Tensor-parallel sizes: {', '.join(map(str, report['tensor_parallel_sizes']))}",
        *filter(None, [report["note"]]),
    ]
    console = plain_console()
    console.print(printable(f"{report['model_type']}, in the format {report['format']}"), table)
    console.print(*map(printable, lines), sep="\n")
