"""`lowbit compare`, beside the same figures worked out from transformers' logits."""

import re
import weakref

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.commands import lowbit
from tests.support.engine import in_fork
from tests.support.models import write_model
from tests.support.server import peak_growth
from tests.support.vision_models import byte_tokenizer
from vllm_plugin_lowbit import hf, host
from vllm_plugin_lowbit.tools import comparison, windows

KEEP = """--additional-config '{"lowbit": {"weights": "keep"}}'"""
M_MMAP_THRESHOLD = -3  # glibc maps each allocation of that size or more by itself.
TEXT = "A line about <s>, and a café.\n" * 20


def write(folder, **settings):
    write_model(folder, "gemma2", **{"vocab_size": 300, "final_logit_softcapping": 3.0} | settings)
    byte_tokenizer({}).save_pretrained(folder)
    return folder


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text").write_text(TEXT)
    return "--text", tmp_path / "text", "--context", 64


def test_the_figures(tmp_path, text):
    folders = write(tmp_path / "model"), write(tmp_path / "reference")
    report = lowbit("compare", *folders, *text, "--json")
    ids = torch.tensor(byte_tokenizer({}).encode(TEXT, split_special_tokens=True)[: 9 * 64]).view(
        9, 64
    )
    with torch.no_grad():
        models = (AutoModelForCausalLM.from_pretrained(each, dtype="float32") for each in folders)
        own, other = (model(ids).logits[:, 32:-1].flatten(0, 1).log_softmax(1) for model in models)
    each = (other.exp() * (other - own)).sum(1)
    divergence = report["kl_divergence"]
    assert (report["tokens"], report["windows"]) == (9 * 31, 9)
    assert divergence["mean"] == pytest.approx(each.mean().item(), rel=1e-4)
    assert divergence["p99"] == pytest.approx(each.quantile(0.99).item(), rel=1e-4)
    assert 0.5 < divergence["mean_error"] / (each.std() / len(each) ** 0.5) < 2
    assert report["equal_first_choices"] == (own.argmax(1) == other.argmax(1)).double().mean()
    for role, logprobs in (("model", own), ("reference", other)):
        loss = torch.nn.functional.nll_loss(logprobs, ids[:, 33:].flatten())
        assert report[role]["perplexity"] == pytest.approx(loss.exp().item(), rel=1e-4)
        assert report[role]["file_bytes"] == (tmp_path / role / "model.safetensors").stat().st_size


def test_a_model_against_itself_and_rounded(tmp_path):
    model = write(tmp_path)
    same, eight, four = (
        lowbit("compare", model, model, "--windows", 2, "--json", *flags)
        for flags in (
            ["--weights", "int4", "--reference-weights", "int4"],
            ["--weights", "int8"],
            ["--weights", "int4"],
        )
    )
    assert set(same["kl_divergence"].values()) == {0}
    assert same["equal_first_choices"] == 1
    assert 0 < 20 * eight["kl_divergence"]["mean"] < four["kl_divergence"]["mean"]
    sizes = [each["memory_bytes"] for each in (four["model"], eight["model"], four["reference"])]
    assert sizes == sorted(set(sizes))
    assert eight["model"]["serving"] is None
    said = lowbit("compare", model, model, "--windows", 1)
    assert "mean:            0.000000 ± 0.000000" in said
    assert "weights were kept as they are stored" in said
    assert KEEP in said
    with pytest.warns(UserWarning, match=re.escape(KEEP)):
        hf.load_model(model)


@pytest.fixture
def large_logits(tmp_path):
    """A model whose logits take 20 MB for each window."""
    return write(tmp_path, vocab_size=20_000, num_hidden_layers=1, max_position_embeddings=512)


def peaks_after(model, counts):
    # On the heap, chance decides whether a freed tensor's place is reused: 50 MB of a peak.
    host.C_LIBRARY.mallopt(M_MMAP_THRESHOLD, 2**19)
    peaks = []
    with peak_growth(psutil.Process()) as growth:
        for count in counts:
            lowbit("compare", model, model, "--windows", count)
            peaks.append(growth())
    return peaks


def test_memory_does_not_grow_with_the_text(large_logits):
    few, many = in_fork(peaks_after, large_logits, (4, 24))
    assert many < few + 25e6


def held_before_each_window(model, count):
    held = []

    def track(tokens, name):
        for window in tokens:
            held.append(host.anonymous_bytes())
            yield window

    comparison.compare([model], model, None, 512, count, "keep", "keep", "auto", track)
    return held[count:]  # The reference comes first, and makes no logits then.


def test_a_window_leaves_no_holes_in_the_heap(large_logits):
    before, first, *later = in_fork(held_before_each_window, str(large_logits), 16)
    assert first < before + 20e6
    assert max(later) < first + 5e6


def test_one_model_is_held_at_a_time(tmp_path, text, monkeypatch):
    model, build, layers = write(tmp_path / "model"), comparison.build_model, []

    def watched(*arguments):
        assert [layer() for layer in layers] == [None] * len(layers)
        layers.append(weakref.ref((built := build(*arguments)).model.layers[0].mlp.up_proj))
        return built

    monkeypatch.setattr(comparison, "build_model", watched)
    lowbit("compare", model, model, *text)
    assert len(layers) == 2


def test_a_text_as_windows_saves_it_and_one_that_names_a_marker(tmp_path):
    (tmp_path / "text").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    assert windows.read_text(tmp_path / "text") == TEXT[:-1]
    tokenizer = byte_tokenizer({})
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    assert tokenizer.bos_token_id not in windows.cut(TEXT, tokenizer, 64)
    tokenizer.add_bos_token = True
    starts = windows.cut(TEXT, tokenizer, 64) == tokenizer.bos_token_id
    assert starts[:, 0].all()
    assert not starts[:, 1:].any()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"Hi", "Give a longer text"),
        (b"caf\xe9", "not UTF-8"),
        (TEXT.encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_text_that_cannot_be_used(tmp_path, data, cause):
    model = write(tmp_path)
    (tmp_path / "text").write_bytes(data)
    assert (
        cause
        in lowbit("compare", model, model, "--text", tmp_path / "text", "--json", status=1)["error"]
    )


def test_another_vocabulary_is_refused(tmp_path, text):
    model, reference = write(tmp_path / "model"), write(tmp_path / "reference")
    file = model / "tokenizer.json"
    file.write_text(file.read_text().replace('"a"', '"ab"'))
    assert "same vocabulary" in lowbit("compare", model, reference, *text, status=1)


def test_several_models_share_one_run_of_the_reference(tmp_path, text, monkeypatch):
    reference, other, four = write(tmp_path / "a"), write(tmp_path / "$b_$"), tmp_path / "four"
    lowbit("export", reference, four, "--weights", "int4")
    alone = [
        lowbit("compare", other, reference, *text, "--json", "--weights", "int8"),
        lowbit("compare", four, reference, *text, "--json"),
    ]
    build, built = comparison.build_model, []
    monkeypatch.setattr(comparison, "build_model", lambda *x: built.append(x[0]) or build(*x))
    command = "compare", other, four, reference, *text, "--weights", "int8"
    assert lowbit(*command, "--json")["comparisons"] == alone
    assert built == list(map(str, (reference, other, four)))
    table = lowbit(*command, "--plot", tmp_path / "plot.svg")
    assert re.search(r"four .* 0\.\d{4} ±.*\n.*b_\$, rounded to int8 .*\n.*the reference", table)
    assert "KL divergence, mean" in (tmp_path / "plot.svg").read_text()
    assert "cannot be written" in lowbit(*command, "--plot", tmp_path / "no/p.png", status=1)
