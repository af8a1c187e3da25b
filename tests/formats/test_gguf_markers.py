"""Markers, ends and chat templates, in a byte-level vocabulary whose token 0 is "!"."""

import jinja2
import pytest
import xgrammar
from tokenizers.pre_tokenizers import ByteLevel
from transformers import AutoTokenizer

from tests.support.gguf_files import write_edited
from vllm_plugin_lowbit.checkpoint.gguf.model import GgufModel
from vllm_plugin_lowbit.checkpoint.gguf.splitting import pre_tokenizer

NORMAL, CONTROL, UNUSED = 1, 3, 5
BOS, EOS, FIRST_EXTRA = 257, 258, 259
CHAT = [
    {"role": "system", "content": "S"},
    {"role": "user", "content": "U"},
    {"role": "assistant", "content": "A"},
    {"role": "user", "content": "V"},
]


@pytest.fixture
def made(tmp_path):
    """The model, and its tokenizer as vLLM gets it: from a folder."""

    def made(template=None, extra=None, named=None, layers=1, **keys):
        kinds = dict.fromkeys([*sorted(ByteLevel.alphabet()), "!!"], NORMAL)
        kinds |= {"<bos>": CONTROL, "<stop>": CONTROL} | (extra or {})
        usual = {"model": "gpt2", "pre": "gpt-2", "merges": ["! !"]}
        usual |= {"tokens": list(kinds), "token_type": list(kinds.values())}
        usual |= {"bos_token_id": BOS, "eos_token_id": EOS}
        stated = {f"tokenizer.ggml.{key}": value for key, value in (usual | keys).items()}
        stated["tokenizer.chat_template"] = template
        stated |= {f"tokenizer.chat_template.{name}": text for name, text in (named or {}).items()}
        sizes = {"vocab_size": 288, "num_hidden_layers": layers}
        model = GgufModel(write_edited(tmp_path / "m.gguf", keys=stated, **sizes))
        model.save_tokenizer(tmp_path / "saved")
        return model, AutoTokenizer.from_pretrained(tmp_path / "saved")

    return made


def prompt(tokenizer, **options):
    return tokenizer.apply_chat_template(
        CHAT, tokenize=False, add_generation_prompt=True, **options
    )


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("mistral-v7-tekken", "[SYSTEM_PROMPT]S[/SYSTEM_PROMPT][INST]U[/INST]A</s>[INST]V[/INST]"),
        ("mistral-v3", "[INST] S\n\nU[/INST] A</s>[INST] V[/INST]"),
        (
            "chatml",
            "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nU<|im_end|>\n<|im_start|>assistant"
            "\nA<|im_end|>\n<|im_start|>user\nV<|im_end|>\n<|im_start|>assistant\n",
        ),
    ],
)
def test_a_template_that_is_only_a_name(made, name, expected):
    model, tokenizer = made(name)
    assert prompt(tokenizer) == expected
    assert model.warning() is None


def test_an_unknown_name_asks_for_a_template_and_stays_text(made):
    model, tokenizer = made("new\"') }} \\")
    assert "--chat-template" in model.warning()
    with pytest.raises(jinja2.TemplateError, match=r"new.*--chat-template"):
        prompt(tokenizer)
    assert tokenizer.encode("!!") == [256]


def test_mistral_small_needs_no_template(made):
    assert made(pre="tekken")[1].chat_template is None
    assert prompt(made(pre="tekken", layers=40)[1]).startswith("<bos>[SYSTEM_PROMPT]S[/SYSTEM")


def test_tools_pick_their_own_template(made):
    named = {"tool_use": "{{ tools[0].name }}"}
    _, tokenizer = made("{{ messages[0].content }}", named=named, add_bos_token=True)
    assert (prompt(tokenizer), prompt(tokenizer, tools=[{"name": "f"}])) == ("<bos>S", "<bos>f")


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("  {% if true %}\n{{ 'a' }}{% endif %}\n", "<bos>a"),
        ("{{- bos_token }}{{ 'a' }}", "<bos>a"),
        ("{% set x = 1 %}{{ '<bos>a' }}\n", "<bos>a"),
        ("{% if tools %}{{ bos_token }}{% endif %}a\n  ", "<bos>a\n  "),
        ("\na{{ bos_token }}", "<bos>\na<bos>"),
    ],
)
def test_a_chat_begins_with_exactly_one_bos(made, template, expected):
    assert prompt(made(template, add_bos_token=True)[1]) == expected


@pytest.mark.parametrize("types", [{}, {"token_type": None}])
@pytest.mark.parametrize("role", ["padding", "unknown", "bos", "eos"])
def test_an_ordinary_token_stays_ordinary_in_any_role(made, role, types):
    _, tokenizer = made(**{f"{role}_token_id": 0}, **types)
    assert tokenizer.encode("!!") == [256]
    assert tokenizer.decode([0, 256], skip_special_tokens=True) == "!!!"


def test_markers_that_are_typed_as_ordinary(made):
    extra = dict.fromkeys(["<end_of_turn>", "<|end|>", "<|user|>", "<think>", "</s>"], NORMAL)
    model, tokenizer = made("{{ '<|' ~ 'user|>' }}<think><end_of_turn><|end|>", extra)
    ids = tokenizer.apply_chat_template(CHAT)["input_ids"]
    assert [index - FIRST_EXTRA for index in ids] == [2, 3, 0, 1]
    assert tokenizer.decode(ids, skip_special_tokens=True) == "<think>"
    assert len(tokenizer.encode("</s>")) == 4
    assert model.token_ids["eos_token_id"] == [EOS, FIRST_EXTRA, FIRST_EXTRA + 1]


def test_any_spelling_of_an_end_of_turn_is_one_token_and_stops(made):
    ends = ["<|endofturn|>", "<|END_OF_TURN_TOKEN|>", "<|turn_end|>", "[|endofturn|]"]
    others = ["<|end_of_thought|>", "<|START_OF_TURN_TOKEN|>"]
    model, tokenizer = made(extra=dict.fromkeys(ends + others, NORMAL))
    ids = list(range(FIRST_EXTRA, FIRST_EXTRA + len(ends)))
    assert tokenizer.encode("".join(ends)) == ids
    assert model.token_ids["eos_token_id"] == [EOS, *ids]


@pytest.mark.parametrize(
    "named", [{}, {"eot_token_id": FIRST_EXTRA}, {"eos_token_id": FIRST_EXTRA}]
)
def test_the_end_of_the_reasoning_does_not_end_the_answer(made, named):
    extra = dict.fromkeys(["<|end|>", "<|flush|>", "<|calls|>"], CONTROL)
    model, tokenizer = made(extra=extra, **named)
    ends = {tokenizer.eos_token_id, *model.token_ids["eos_token_id"]}
    assert ends - {EOS} == {FIRST_EXTRA + 1, FIRST_EXTRA + 2}


def test_what_ends_an_answer(made):
    ends = ["<|fim_pad|>", "<|repo_name|>", "<|file_sep|>", "</s>"]
    extra = dict.fromkeys([*ends, "<|fim_prefix|>"], CONTROL)
    model, _ = made(
        extra=extra, fim_sep_token_id=5, eos_token_ids=[6, 999], suppress_tokens=[7, -1]
    )
    assert set(model.token_ids["eos_token_id"]) == {5, 6, *range(EOS, FIRST_EXTRA + len(ends))}
    assert model.token_ids["suppress_tokens"] == [7]


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_unused_tokens_have_no_text_and_move_no_other(made, kind):
    extra = {"[PAD259]": UNUSED, "<|a|>": CONTROL, "[PAD261]": UNUSED}
    _, tokenizer = made(extra=extra, model=kind)
    assert tokenizer.decode([0, 259, 260, 261]) == "!<|a|>"
    assert tokenizer.encode("<|a|>", add_special_tokens=False) == [260]
    assert 259 not in tokenizer.encode("[PAD259]")


def test_the_files_normalizers(made):
    _, plain = made()
    _, tokenizer = made(**{"normalizer.nfc": True, "normalizer.lowercase": True})
    assert tokenizer.encode("E\u0301") == plain.encode("\u00e9") != plain.encode("e\u0301")


@pytest.mark.parametrize(("scheme", "count"), [("always", 2), ("first", 1), ("never", 0)])
def test_where_sentencepiece_puts_a_space(made, scheme, count):
    keys = {"model": "llama", "metaspace.prepend_scheme": scheme}
    _, tokenizer = made(extra={"\u2581": NORMAL}, **keys)
    assert tokenizer.encode("a<stop>b").count(FIRST_EXTRA) == count


@pytest.mark.parametrize(
    ("pre", "pieces"),
    [
        ("pixtral", ["my", "Name", "'s", " ", "1", "2", "3", "\n", "你好"]),
        ("deepseek-coder", ["myName", "'", "s", " ", "1", "2", "3", "\n", "你好"]),
        ("deepseek-v3", ["myName", "'s", " ", "123", "4", "你好かな", "abc", ".foo", "}\n"]),
        ("kimi-k2", ["my", "Name's", " ", "123", "4", "你好", "かなabc", ".foo", "}\n"]),
        ("glm4", ["myName", "'s", " ", "123", "4", "你好かなabc", ".foo", "}\n"]),
        ("deepseek-llm", ["myName", "'", "s", " ", "123", "\n", "你好"]),
    ],
)
def test_how_text_is_split(pre, pieces):
    text = "".join(pieces)
    assert [text[slice(*at)] for _, at in pre_tokenizer(pre).pre_tokenize_str(text)] == pieces


def test_json_never_takes_an_unused_token(made):
    _, tokenizer = made(extra={"[PAD259]": UNUSED, "<|a|>": CONTROL, "[PAD261]": UNUSED})
    info = xgrammar.TokenizerInfo.from_huggingface(tokenizer, vocab_size=288)
    matcher = xgrammar.GrammarMatcher(xgrammar.GrammarCompiler(info).compile_builtin_json_grammar())
    assert matcher.accept_string('{"a": "')
    assert [matcher.accept_token(index) for index in (259, 261, 256)] == [False, False, True]
