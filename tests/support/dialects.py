"""For each way of calling tools: a short chat template, and a tiny model that says what it is told.

A request's `vllm_xargs` has the tokens of its answer under "script", and those that it would
like still better under "wish".
"""

import re
from typing import NamedTuple

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.support.families import GPT_OSS
from tests.support.models import write_model
from tests.support.vision_models import byte_tokenizer

THOUGHT, ANSWER, ARGUMENTS = "They ask about Oslo.", "It is cold.", '{"city": "Oslo"}'
JSON_CALL = f'{{"name": "weather", "arguments": {ARGUMENTS}}}'
XML_CALL = "<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>"
MARKER = re.compile(
    r"</?think>|</?tool_call>|<[|\uff5c][^<>]+>|<[a-z_]+\|>|\[/?(?:TOOL_CALLS|ARGS|THINK)\]"
)
BAR = "\N{FULLWIDTH VERTICAL LINE}"


class Dialect(NamedTuple):
    parsers: tuple[str, str | None]
    call: str
    thinking: str = ""  # What the model says before its call or its answer.
    prompt: str = ""  # What the template ends with.
    answer: str = ANSWER
    template_settings: dict | None = None

    @property
    def template(self):
        """It shows an earlier call, and the thinking before it, as the model would write them."""
        return (
            "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}{{ m.role }}: "
            "{% if m.role == 'tool' %}ipython {% endif %}{{ m.content or '' }}"
            f"{{% if m.tool_calls %}}{self.thinking}{self.call}{{% endif %}}<eos>{{% endfor %}}"
            f"<|im_start|>assistant<|im_middle|>{self.prompt}"
        )


def deepseek(name):
    return f"<{BAR}{name.replace(' ', '▁')}{BAR}>"


THINK = f"<think>{THOUGHT}</think>"
HERMES = f"<tool_call>\n{JSON_CALL}\n</tool_call>"
DIALECTS = {
    "Llama 3": Dialect(("llama3_json", None), JSON_CALL.replace("arguments", "parameters")),
    "Qwen2": Dialect(("hermes", None), HERMES),
    "Qwen3": Dialect(
        ("hermes", "qwen3"),
        HERMES,
        THINK,
        "{% if enable_thinking is false %}<think></think>{% endif %}",
    ),
    "Qwen3.5": Dialect(
        ("qwen3_coder", "qwen3"),
        f"<tool_call>\n{XML_CALL}\n</tool_call>",
        f"{THOUGHT}</think>",
        "<think>{% if enable_thinking is false %}</think>{% endif %}",
    ),
    "Mistral": Dialect(("mistral", None), f"[TOOL_CALLS][{JSON_CALL}]"),
    "Ministral 3": Dialect(
        ("mistral", "mistral"), f"[TOOL_CALLS]weather[ARGS]{ARGUMENTS}", f"[THINK]{THOUGHT}[/THINK]"
    ),
    "Gemma 4": Dialect(
        ("gemma4", "gemma4"),
        '<|tool_call>call:weather{city:<|"|>Oslo<|"|>}<tool_call|>',
        f"<|channel>thought\n{THOUGHT}<channel|>",
        template_settings={"enable_thinking": True},
    ),
    "DeepSeek-V3.1": Dialect(
        ("deepseek_v31", "deepseek_v3"),
        f"{deepseek('tool calls begin')}{deepseek('tool call begin')}weather{deepseek('tool sep')}"
        f"{ARGUMENTS}{deepseek('tool call end')}{deepseek('tool calls end')}",
        f"{THOUGHT}</think>",
        "{{ '<think>' if thinking else '</think>' }}",
        template_settings={"thinking": True},
    ),
    "Kimi K2": Dialect(
        ("kimi_k2", "kimi_k2"),
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:0"
        f"<|tool_call_argument_begin|>{ARGUMENTS}<|tool_call_end|><|tool_calls_section_end|>",
        THINK,
    ),
    "GLM-4.5": Dialect(
        ("glm47", "qwen3"),
        "<tool_call>weather<arg_key>city</arg_key><arg_value>Oslo</arg_value></tool_call>",
        THINK,
        "{% if enable_thinking is false %}<think></think>{% endif %}",
    ),
    "gpt-oss": Dialect(
        ("openai", "openai_gptoss"),
        "<|channel|>commentary to=functions.weather <|constrain|>json"
        f"<|message|>{ARGUMENTS}<|call|>",
        f"<|channel|>analysis<|message|>{THOUGHT}<|end|><|start|>assistant",
        answer=f"<|channel|>final<|message|>{ANSWER}<|return|>",
    ),
}


def write_speaker(folder, dialect, template=None):
    """Returns a function that gives the script for a text."""
    template = template or dialect.template
    if dialect.parsers[0] == "openai":
        return _write_gpt_oss(folder)
    tokenizer = byte_tokenizer({})
    tokenizer.add_tokens(sorted(set(MARKER.findall(template + dialect.thinking + dialect.call))))
    tokenizer.chat_template = template
    write_model(folder, vocab_size=len(tokenizer), max_position_embeddings=4096, eos_token_id=2)
    tokenizer.save_pretrained(folder)
    return lambda text: [*tokenizer.encode(text), tokenizer.eos_token_id]


def _write_gpt_oss(folder):
    """vLLM writes and reads its chats with the Harmony library, which has the real vocabulary."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode
    from vllm.entrypoints.openai.parser.harmony_utils import get_encoding

    harmony, letters = get_encoding(), bytes_to_unicode()
    size, first_marker = 200_019, 199_998
    words = {f"unused{number}": number for number in range(256, size)}
    dialect = DIALECTS["gpt-oss"]
    said = harmony.encode(dialect.thinking + dialect.call + dialect.answer, allowed_special="all")
    markers = {number: harmony.decode([number]) for number in said if number >= first_marker}
    for number in {*range(256), *said}:
        words.pop(f"unused{number}", None)
        words["".join(map(letters.get, harmony._inner.decode_bytes([number])))] = number
    backend = Tokenizer(models.BPE(words, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(list(markers.values()))
    ends = [words["<|return|>"], words["<|call|>"]]
    write_model(folder, "gpt_oss", **GPT_OSS, vocab_size=size, hidden_size=32, eos_token_id=ends)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|return|>"
    )
    tokenizer.save_pretrained(folder)
    return lambda text: harmony.encode(text, allowed_special="all")


def follow_scripts():
    """Call it in the server's process. A grammar still has the last word."""
    from vllm_plugin_lowbit.serving.cpu.sampling.sampler import LowbitSampler

    add, sample, scripts = LowbitSampler.add_request, LowbitSampler._sample_one_each, {}

    def add_request(self, req_idx, sampling_params):
        scripts[req_idx] = sampling_params.extra_args or {}
        add(self, req_idx, sampling_params)

    def sample_one_each(self, logits, batch):
        for row, slot in enumerate(batch.idx_mapping_np):
            place = int(batch.seq_lens[row] - self.req_states.prefill_len[slot])
            for key, bias in (("script", 1000), ("wish", 2000)):
                if 0 <= place < len(tokens := scripts[slot].get(key, ())):
                    logits[row, tokens[place]] += bias
        return sample(self, logits, batch)

    LowbitSampler.add_request, LowbitSampler._sample_one_each = add_request, sample_one_each
