import io
from pydoc_data.topics import topics

import pytest
import sentencepiece
from transformers import AutoTokenizer, Qwen2Tokenizer

from tests.support.gguf_files import byte_pair_metadata, convert, save
from tests.support.models import write_model
from vllm_plugin_lowbit.checkpoint.gguf.model import GgufModel
from vllm_plugin_lowbit.formats import CheckpointError

TEXTS = [
    "Crème brûlée, naïve façade and e\u0301",
    "Fine 😀👩‍👩‍👧 🇯🇵!",
    "你好，世界。こんにちは 안녕하세요",  # noqa: RUF001
    "In 2024, 1234567 items cost  $3.50;\n\n\tit's   so\r\n",
    topics["assignment"][:3000],
]
CHAT = [{"role": "user", "content": TEXTS[1]}, {"role": "assistant", "content": TEXTS[2]}]


@pytest.fixture(scope="module")
def open_with(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_model(folder, num_hidden_layers=1, vocab_size=49216, hidden_size=32)
    _, own_metadata, tensors, _ = convert(folder, lambda name: "Q8_0")

    def open_with(metadata):
        (folder / "m.gguf").unlink(missing_ok=True)
        save(folder / "m.gguf", "llama", own_metadata | metadata, tensors)
        return GgufModel(folder / "m.gguf")

    return open_with


@pytest.fixture
def reloaded(open_with, tmp_path):
    """As vLLM gets it: from a folder."""

    def reloaded(metadata):
        open_with(metadata).save_tokenizer(tmp_path)
        return AutoTokenizer.from_pretrained(tmp_path)

    return reloaded


@pytest.fixture
def smollm():
    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


def assert_same_ids(ours, original, texts):
    for text in texts:
        ids = original.encode(text)
        assert ours.encode(text) == ids
        assert ours.decode(ids) == original.decode(ids)


def test_smollm_has_the_ids_of_its_original(reloaded, smollm):
    ours = reloaded(byte_pair_metadata(smollm, "smollm"))
    assert_same_ids(ours, smollm, [*TEXTS, "<|im_start|>user\nHi<|im_end|>\n<|im_start|>"])
    assert ours.apply_chat_template(CHAT) == smollm.apply_chat_template(CHAT)
    assert ours.decode(ours.encode("<|im_start|>Hi<|im_end|>"), skip_special_tokens=True) == "Hi"


def test_qwens_splitting_and_markers_of_any_script(reloaded):
    original = Qwen2Tokenizer().train_new_from_iterator([*TEXTS * 9, topics["types"]], 900)
    markers = ["<｜User｜>", "<think>", "a b"]  # noqa: RUF001
    original.add_special_tokens({"additional_special_tokens": markers[:1]})
    original.add_tokens(markers[1:])
    ours = reloaded(byte_pair_metadata(original, "qwen2", size=1000))
    assert_same_ids(ours, original, [*TEXTS, "x".join(markers)])
    assert ours.decode(ours.encode("".join(markers)), skip_special_tokens=True) == "<think>a b"


@pytest.mark.parametrize(
    ("pre", "flag", "count"),
    [("smollm", None, 0), ("smollm", True, 1), ("llama-bpe", None, 1), ("llama-bpe", False, 0)],
)
def test_plain_text_gets_a_bos_if_asked_and_a_chat_never_gets_two(
    reloaded, smollm, pre, flag, count
):
    smollm.chat_template = "{{ bos_token }}{{ messages[0].content }}"
    ours = reloaded(byte_pair_metadata(smollm, pre) | {"tokenizer.ggml.add_bos_token": flag})
    assert ours.encode("Hi").count(smollm.bos_token_id) == count
    assert ours.apply_chat_template(CHAT)["input_ids"].count(smollm.bos_token_id) == 1


def test_the_end_of_a_turn_stops_even_if_the_file_names_another_end(open_with, smollm):
    metadata = byte_pair_metadata(smollm, "smollm") | {
        "tokenizer.ggml.eos_token_id": 0,
        "tokenizer.ggml.eot_token_id": 7,
    }
    assert open_with(metadata).token_ids["eos_token_id"] == [
        0,
        7,
        smollm.convert_tokens_to_ids("<|im_end|>"),
    ]


def test_markers_are_found_without_token_types(open_with, reloaded, smollm):
    metadata = byte_pair_metadata(smollm, "smollm") | {
        "tokenizer.ggml.token_type": None,
        "tokenizer.ggml.eos_token_id": 0,
    }
    assert reloaded(metadata).apply_chat_template(CHAT) == smollm.apply_chat_template(CHAT)
    assert open_with(metadata).token_ids["eos_token_id"] == [0, 2]


def test_without_scores_runs_of_spaces_merge_last(reloaded):
    tokens = ["<unk>", "<s>", "</s>", "▁▁", "▁a", "▁", "a"]
    ours = reloaded({"tokenizer.ggml.model": "llama", "tokenizer.ggml.tokens": tokens})
    assert ours.tokenize(" a") == ["▁", "▁a"]


@pytest.mark.parametrize("adds_space", [True, False])
@pytest.mark.parametrize("has_scores", [True, False])
def test_sentencepiece_has_the_ids_of_the_real_library(reloaded, adds_space, has_scores):
    file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(topics["types"].splitlines() + TEXTS[:3] * 9),
        model_writer=file,
        model_type="bpe",
        vocab_size=900,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=adds_space,
        minloglevel=2,
    )
    original = sentencepiece.SentencePieceProcessor(model_proto=file.getvalue())
    ids = range(original.vocab_size())
    keys = {
        "model": "llama",
        "tokens": [original.id_to_piece(index) for index in ids],
        "scores": [original.get_score(index) if has_scores else -1000.0 for index in ids],
        "token_type": [2, 3, 3] + [6 if original.is_byte(index) else 1 for index in ids[3:]],
        "add_space_prefix": adds_space,
    }
    ours = reloaded({f"tokenizer.ggml.{key}": value for key, value in keys.items()})
    for text in [*TEXTS, " the  type"]:
        assert ours.encode(text) == original.encode(text, add_bos=True)
        assert ours.decode(original.encode(text)) == text
    assert ours.encode("</s>the") == [1, 2, *original.encode("the")]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pre": "new"}, "pre = 'new'"),
        ({"model": "rwkv"}, "model = 'rwkv'"),
        ({"merges": ["no such"]}, "cannot be built"),
    ],
)
def test_a_tokenizer_that_would_be_wrong_is_refused_with_the_way_out(
    open_with, smollm, change, message
):
    changed = {f"tokenizer.ggml.{key}": value for key, value in change.items()}
    with pytest.raises(CheckpointError, match=f"{message}.*--tokenizer"):
        open_with(byte_pair_metadata(smollm, "smollm") | changed).tokenizer()
