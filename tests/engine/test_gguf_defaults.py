"""What a GGUF file sets beside its weights, and the cache that carries it to vLLM."""

import os
import resource
from pathlib import Path

import pytest

from tests.support.engine import generate, in_fork, model_context, start
from tests.support.gguf_files import write_edited
from vllm_plugin_lowbit import hf

VOCABULARY = {
    "tokenizer.ggml.model": "llama",
    "tokenizer.ggml.tokens": ["<unk>", "<s>", "</s>", *(f"t{index}" for index in range(197))],
}


def defaults_and_tokens(file):
    llm = start(file)
    tokens = generate(llm, [[5, 6]], max_tokens=20, temperature=1)[0].outputs[0].token_ids
    with pytest.raises(Exception, match=r"No token is possible .* suppress_tokens"):
        generate(llm, [[5, 6]], allowed_token_ids=[7, 8])
    defaults = llm.get_default_sampling_params()
    return (defaults.temperature, defaults.top_k, defaults.min_p), set(tokens)


def test_sampling_defaults_and_suppressed_tokens(tmp_path):
    keys = {"general.sampling.temp": 0.6, "general.sampling.top_k": 50}
    keys |= {"general.sampling.min_p": 0.05, "tokenizer.ggml.suppress_tokens": list(range(198))}
    file = write_edited(tmp_path / "m.gguf", keys=keys)
    defaults, tokens = in_fork(defaults_and_tokens, file)
    assert defaults == (0.6, 50, 0.05)
    assert tokens <= {198, 199}
    generation = hf.load_model(file).generation_config
    assert (generation.temperature, generation.suppress_tokens) == (0.6, list(range(198)))


def pooling_of(file):
    with model_context(file, runner="pooling") as config:
        return config.model_config.pooler_config.seq_pooling_type


def test_the_files_pooling_is_the_default(tmp_path):
    file = write_edited(tmp_path / "m.gguf", keys={"{}.pooling_type": 1})
    assert in_fork(pooling_of, file) == "MEAN"


def folders_for(file):
    from vllm.engine.arg_utils import EngineArgs

    from vllm_plugin_lowbit.serving.setup.lone_file import redirect_lone_file

    arguments = EngineArgs(str(file))
    redirect_lone_file(arguments)
    return [Path(arguments.model), Path(arguments.tokenizer)]


def check_the_cache(file, root):
    os.environ["VLLM_CACHE_ROOT"] = str(root)
    os.umask(0o022)
    folders = folders_for(file)
    files = {path: path.read_bytes() for folder in folders for path in folder.iterdir()}
    assert {path.stat().st_mode & 0o777 for path in (*folders, *files)} == {0o755, 0o644}

    nodes = [path.stat().st_ino for path in files]
    assert folders_for(file) == folders
    assert [path.stat().st_ino for path in files] == nodes  # So a read-only cache serves too.

    (folders[0] / "config.json").unlink()
    (folders[1] / "tokenizer.json").write_text("{")
    assert folders_for(file) == folders
    assert {path: path.read_bytes() for path in files} == files

    os.environ["VLLM_CACHE_ROOT"] = str(file)  # Even root cannot make a folder there.
    with pytest.raises(OSError, match=f"{file}/lowbit/.*VLLM_CACHE_ROOT"):
        folders_for(file)

    os.environ["VLLM_CACHE_ROOT"] = str(root / "full")
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, -1))  # The config fits, but no tokenizer.
    with pytest.raises(OSError, match=f"{root}/full/lowbit/.*VLLM_CACHE_ROOT"):
        folders_for(file)
    resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
    assert len(list((root / "full" / "lowbit").iterdir())) == 1


def test_the_cache_is_shared_mended_and_named(tmp_path):
    in_fork(check_the_cache, write_edited(tmp_path / "m.gguf", keys=VOCABULARY), tmp_path / "cache")
