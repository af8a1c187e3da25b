"""Tiny models with draft layers, and what transformers' own layers would guess with them."""

import gguf
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support import engine
from tests.support.families import GEMMA_4, GLM, SHARED_EXPERT, SMALL_STATE, SPARSE
from tests.support.gguf_files import convert, save
from tests.support.models import (
    DEEPSEEK,
    edit_config,
    edit_tensors,
    randomize,
    sized,
    write_model,
)
from tests.support.speculation import answers, counters, make_drafts_free
from vllm_plugin_lowbit import hf

QWEN = SMALL_STATE | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
FAMILIES = {
    "qwen3_5_text": QWEN,
    "qwen3_5_moe_text": QWEN | SHARED_EXPERT,
    "qwen3_next": QWEN | SHARED_EXPERT | {"rope_parameters": None},
    "glm4_moe": GLM,
    "deepseek_v3": DEEPSEEK,
    "deepseek_v32": SPARSE,
}
QWEN_NAMES = {"eh_proj": "fc", "enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden"}
QWEN_NAMES |= {"shared_head.norm": "norm"}


def load(folder):
    return hf.load_model(str(folder), dtype=torch.float32, activations="float", weights="keep")


class Mtp(torch.nn.Module):
    """Equations 21 to 23 of DeepSeek-V3's report, with the embedding first as in checkpoints."""

    def __init__(self, served, block):
        super().__init__()
        self.served, self.block, width = served, block, served.config.hidden_size
        self.enorm, self.hnorm = (type(block.norm)(width, served.config.rms_norm_eps) for _ in "eh")
        self.eh_proj = torch.nn.Linear(2 * width, width, bias=False)
        for norm in (self.enorm, self.hnorm):
            norm.weight.data += torch.randn(width) / 4

    def forward(self, hidden, following):
        embedded = self.served.model.embed_tokens(following)
        joined = self.eh_proj(torch.cat([self.enorm(embedded), self.hnorm(hidden)], -1))
        return self.block(inputs_embeds=joined).last_hidden_state

    @torch.no_grad()
    def logits(self, tokens, length):
        """`tokens` are a request's first `length`, and then drafts."""
        tokens = torch.tensor([tokens])
        hidden = self.served.model(tokens[:, : length - 1]).last_hidden_state
        for end in range(length, tokens.shape[1] + 1):
            hidden = torch.cat([hidden, self(hidden, tokens[:, 1:end])[:, -1:]], 1)
        return self.served.lm_head(hidden[0, -1])

    def outer_tensors(self):
        own = {name: getattr(self, name).weight for name in ("eh_proj", "enorm", "hnorm")}
        return {
            k: x.detach() for k, x in (own | {"shared_head.norm": self.block.norm.weight}).items()
        }


def one_layer(family):
    if family.startswith("qwen"):
        return FAMILIES[family] | {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
    return FAMILIES[family] | {"num_hidden_layers": 1, "first_k_dense_replace": 0}


def stored_tensors(family, block, mtp):
    """`block` is the folder of the model whose one layer it is."""
    is_qwen = family.startswith("qwen")
    inner, outer = ("mtp.layers.0.", "mtp.") if is_qwen else ("model.layers.2.",) * 2
    names = QWEN_NAMES if is_qwen else {}
    return {
        name.replace("model.layers.0.", inner): tensor
        for name, tensor in load_file(block / "model.safetensors").items()
        if ".layers." in name
    } | {f"{outer}{names.get(k, k)}.weight": x.clone() for k, x in mtp.outer_tensors().items()}


def write_with_mtp(folder, family, format_=None, file=None, **settings):
    """Returns the reference. The layer goes among the model's tensors, or else into `file`."""
    write_model(folder, family, format_, **FAMILIES[family] | settings)
    write_model(block := folder / "block", family, format_, **one_layer(family) | settings)
    mtp = Mtp(load(folder), load(block).model)
    tensors = stored_tensors(family, block, mtp)
    if file:
        save_file(tensors, folder / file)
    else:
        edit_tensors(folder, lambda own: own.update(tensors))
    if not family.startswith("qwen"):
        edit_config(folder, num_nextn_predict_layers=1)
    return mtp


def write_gguf_with_mtp(path, beside=None):
    """A Qwen3.5 in Q8_0, whose layer is inside the file or else in `beside`."""
    family, converted = "qwen3_5_text", []
    for name, settings in (("source", QWEN), ("block", one_layer(family))):
        write_model(folder := path.parent / name, family, **settings)
        *stored, values = convert(folder, lambda name: "Q8_0")
        edit_tensors(folder, lambda own, values=values: own.update(values))
        converted.append(stored)
    (architecture, keys, tensors), (_, _, block) = converted
    mtp = Mtp(load(path.parent / "source"), load(path.parent / "block").model)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GLM4_MOE, 3)
    layer = {name.replace("blk.0", "blk.2"): x for name, x in block.items() if "blk" in name}
    for name, values in mtp.outer_tensors().items():
        stored = (values + name.endswith("norm")).numpy()
        layer[names.get_name(f"model.layers.2.{name}") + ".weight"] = stored, "F32"
    with_layer = keys | {
        f"{architecture}.block_count": 3,
        f"{architecture}.nextn_predict_layers": 1,
    }
    if beside:
        beside.parent.mkdir(exist_ok=True)
        save(path, architecture, keys, tensors)
        save(beside, architecture, with_layer, layer)
    else:
        save(path, architecture, with_layer, tensors | layer)
    return mtp


class Assistant:
    def __init__(self, served, own):
        self.served, self.own = served, own

    @torch.no_grad()
    def logits(self, tokens, length):
        """As transformers' own generation asks it."""
        tokens, window = torch.tensor([tokens]), self.served.config.sliding_window
        read = self.served.model(tokens[:, : length - 1], return_shared_kv_states=True)
        states, hidden = dict(read.shared_kv_states), read.last_hidden_state[:, -1:]
        states["sliding_attention"] = [x[:, :, -window:] for x in states["sliding_attention"]]
        for token in tokens[0, length - 1 :]:
            inputs = torch.cat([self.served.model.embed_tokens(token.view(1, 1)), hidden], -1)
            place = torch.tensor([[length - 1]])
            guess = self.own(inputs_embeds=inputs, position_ids=place, shared_kv_states=states)
            hidden = guess.last_hidden_state
        return guess.logits[0, 0]


def write_with_assistant(folder, own_folder, settings):
    write_model(folder, "gemma4_text", **settings)
    heads = {key: value for key, value in settings.items() if "key_value" in key or "_eq_" in key}
    text = GEMMA_4 | heads | {"hidden_size": 64, "vocab_size_per_layer_input": 0}
    text = transformers.Gemma4TextConfig(**sized(**text | {"final_logit_softcapping": None}))
    config = transformers.Gemma4AssistantConfig(text_config=text, backbone_hidden_size=128)
    own = randomize(transformers.Gemma4AssistantForCausalLM(config)).eval()
    own.save_pretrained(own_folder)
    served = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return Assistant(served, own)


def write_assistant_as_gguf(folder, path):
    """With the keys and names of llama.cpp's converter."""
    keys = {"block_count": 4, "nextn_predict_layers": 4, "context_length": 256}
    keys |= {"embedding_length": 64, "embedding_length_out": 128, "feed_forward_length": 192}
    keys |= {"rope.freq_base": 1e6, "rope.freq_base_swa": 1e4}
    heads = {"head_count": 4, "head_count_kv": 2, "key_length": 64, "key_length_swa": 32}
    heads |= {"sliding_window": 11, "sliding_window_pattern": [True, False] * 2}
    keys |= {f"attention.{k}": x for k, x in (heads | {"layer_norm_rms_epsilon": 1e-6}).items()}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GEMMA4, 4)
    tensors = {"rope_freqs.weight": torch.tensor([1] * 8 + [1e30] * 24)}
    for name, tensor in load_file(folder / "model.safetensors").items():
        layer = name.removesuffix(".weight")
        tensors[f"{names.get_name(layer) or f'nextn.{layer}'}.weight"] = tensor
    keys = {f"gemma4-assistant.{key}": value for key, value in keys.items()}
    save(path, "gemma4-assistant", keys, {k: (x.numpy(), "F32") for k, x in tensors.items()})


def guesses(model, rounds, **options):
    """The answers, the counters, and each guess's tokens, request's length and logits.

    Nothing is rounded, and each request is guessed three tokens ahead in every step.
    """
    from vllm_plugin_lowbit.serving.cpu.speculation import draft_head, guessing, layer_networks

    draft_head.ROUNDING, found = "keep", []
    layer_networks.ROUNDING.update(weights="keep", head="keep")
    draft_head.DraftHead.choose = lambda self, *given: self.logits(*given[:2])[0].tolist()

    def three_drafts(self, prices, ends, vocabulary, ask):
        tokens, length = list(self._lookup.tokens), self.length
        while len(tokens) < length + 3 and (logits := ask(tokens)):
            found.append((tokens[:], length, logits))
            tokens.append(logits.index(max(logits)))
        # A random layer is never right, but lookup often is.
        return stock(self, prices, ends, vocabulary, None)

    stock, guessing.Guesser.drafts = guessing.Guesser.drafts, three_drafts
    make_drafts_free()
    lowbit = engine.EXACT["lowbit"] | {"weights": "keep"} | options.pop("lowbit", {})
    llm = engine.start(model, lowbit, dtype="float32", disable_log_stats=False, **options)
    try:
        return [answers(llm, requests) for requests in rounds], counters(llm), found
    finally:
        llm.llm_engine.engine_core.shutdown()
