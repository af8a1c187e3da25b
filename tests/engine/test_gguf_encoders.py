"""Embeddings and scores from a lone GGUF."""

import pytest
import torch
import transformers

from tests.support.encoders import (
    TEXTS,
    assert_pools,
    embeddings_of,
    logits_of,
    save_encoder,
    unigram_keys,
    word_piece_keys,
    write_encoder,
)
from tests.support.engine import EXACT
from tests.support.gguf_files import byte_pair_metadata, write_gguf
from tests.support.models import randomize, sized
from vllm_plugin_lowbit.checkpoint.gguf.model import GgufModel

HARD = [
    "Héllo, wörld!  It's UNAFFABLE\tto  split 12,345.6 (so) ... ",
    "東京 and \uff21\uff22\uff23 \ufb01ne \U0001f642 naïve Москва",
]


@pytest.mark.parametrize(
    ("family", "number", "pooling"), [("bert", 1, "MEAN"), ("xlm-roberta", 2, "CLS")]
)
def test_bert_and_its_kin(tmp_path, family, number, pooling):
    model = write_encoder(tmp_path, family)
    file = save_encoder(tmp_path / "m.gguf", model, {"pooling_type": number})
    assert assert_pools(file, TEXTS, embeddings_of(model, TEXTS, pooling), 1e-4, **EXACT) == [[]]


def test_nomic_bert(tmp_path):
    config = transformers.NomicBertConfig(**sized(num_key_value_heads=None, head_dim=None))
    model = randomize(transformers.AutoModel.from_config(config)).half().float().eval()
    file = save_encoder(tmp_path / "m.gguf", model, {"pooling_type": 1, "rope.freq_base": 1000.0})
    assert assert_pools(file, TEXTS, embeddings_of(model, TEXTS, "MEAN"), 1e-4, **EXACT) == [[]]


@pytest.mark.each_vllm
def test_embedding_gemma_needs_its_last_two_matrices(tmp_path):
    layers = {"num_hidden_layers": 6, "layer_types": None, "query_pre_attn_scalar": 32}
    model = write_encoder(tmp_path, "gemma3_text", **layers)
    keys = {
        **{"pooling_type": 1, "attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e6},
        **{"attention.head_count_kv": 2, "attention.key_length": 32},
        "attention.sliding_window": model.config.to_dict()["sliding_window"],
    }
    with pytest.raises(ValueError, match="lacks the matrices that follow its pooling"):
        GgufModel(save_encoder(tmp_path / "bare.gguf", model, keys))
    wide, narrow = torch.randn(256, 128), torch.randn(128, 256)
    more = {"dense_2.weight": wide, "dense_3.weight": narrow}
    file = save_encoder(tmp_path / "m.gguf", model, keys, more=more)
    expected = embeddings_of(model, TEXTS, "MEAN") @ wide.T @ narrow.T
    assert_pools(file, TEXTS, torch.nn.functional.normalize(expected), 1e-4, **EXACT)


def test_a_decoder_with_a_pooling_type_needs_no_flag(tmp_path):
    write_gguf(tmp_path / "m.gguf", "qwen3", metadata={"qwen3.pooling_type": 3})
    model = transformers.AutoModel.from_pretrained(tmp_path / "source", dtype=torch.float32)
    assert_pools(tmp_path / "m.gguf", TEXTS, embeddings_of(model, TEXTS, "LAST"), 1e-4, **EXACT)


def test_a_reranker(tmp_path):
    model = write_encoder(tmp_path, "xlm-roberta", labels=1)
    file = save_encoder(tmp_path / "m.gguf", model, {"pooling_type": 4})
    assert_pools(file, TEXTS, logits_of(model, TEXTS), 1e-3, task="classify", **EXACT)


def test_a_reranker_that_has_lost_its_pooler_is_refused(tmp_path):
    file = save_encoder(tmp_path / "m.gguf", write_encoder(tmp_path, "bert", labels=1), {})
    with pytest.raises(ValueError, match="drops BERT's pooler"):
        GgufModel(file)


def byte_pair_keys(tokenizer):
    pre = "modern-bert" if tokenizer.cls_token == "[CLS]" else "roberta-bpe"
    keys = byte_pair_metadata(tokenizer, pre).items()
    return {key.rpartition(".")[2]: value for key, value in keys if ".ggml." in key}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "family", "keys_of"),
    [
        ("google-bert/bert-base-uncased", "bert", word_piece_keys),
        ("google-bert/bert-base-cased", "bert", word_piece_keys),
        ("FacebookAI/xlm-roberta-base", "xlm-roberta", unigram_keys),
        ("FacebookAI/roberta-base", "xlm-roberta", byte_pair_keys),
        ("answerdotai/ModernBERT-base", "xlm-roberta", byte_pair_keys),
    ],
)
def test_a_real_vocabulary_splits_texts_and_pairs_as_the_original(tmp_path, name, family, keys_of):
    original = transformers.AutoTokenizer.from_pretrained(name)
    model = write_encoder(tmp_path, family, vocab_size=len(original), hidden_size=32)
    ours = GgufModel(save_encoder(tmp_path / "m.gguf", model, {}, keys_of(original))).tokenizer()
    for texts in ([HARD[0]], [HARD[1]], HARD):
        assert dict(ours(*texts)) == dict(original(*texts))
