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
MARKER = re.compile(
    r"</?think>|</?tool_call>|<[|\uff5c][^<>]+>|<[a-z_]+\|>"
    r"|\[/?(?:TOOL_CALLS|CALL_ID|ARGS|THINK)\]"
)
BAR = "\N{FULLWIDTH VERTICAL LINE}"
THINK = ("<think>", "</think>")
MAY_THINK = "{% if enable_thinking is false %}<think></think>{% endif %}"
THINKS = "<think>{% if enable_thinking is false %}</think>{% endif %}"


class Dialect(NamedTuple):
    parsers: tuple[str, str | None]
    one_call: str
    around_calls: tuple[str, str, str] = ("", "", "")  # Before, between and after them.
    pair: tuple[str, str] | None = None  # An argument and the Jinja for all, if they are not JSON.
    markers: tuple[str, str] | None = None  # Of reasoning.
    prompt: str = ""  # What the template ends with.
    around_answer: tuple[str, str] = ("", "")
    arguments: str = "c.function.arguments | tojson"
    drops_calls: bool = False

    @property
    def call(self):
        return self.around_calls[0] + self.one_call + self.around_calls[2]

    @property
    def answer(self):
        return ANSWER.join(self.around_answer)

    @property
    def thinking(self):
        """What the model says before its call or its answer."""
        if not self.markers:
            return ""
        return THOUGHT.join(self.markers).removeprefix(self.prompt.partition("{%")[0])

    @property
    def template(self):
        before, between, after = self.around_calls
        written, jinja = self.pair or (ARGUMENTS, f"{{{{ {self.arguments} }}}}")
        call = self.one_call.replace(written, jinja).replace("weather", "{{ c.function.name }}")
        calls = (
            f"{before}{{%+ for c in m.tool_calls +%}}{call.replace('a1b2c3d4e', '{{ c.id }}')}"
            f"{{% if not loop.last +%}}{between}{{%+ endif %}}{{% endfor +%}}{after}"
        )
        thought = "{{ m.reasoning_content }}".join(self.markers) if self.markers else ""
        text = "{{ m.content }}".join(self.around_answer)
        return (
            "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}"
            "<|im_start|>{{ m.role }}<|im_middle|>{% if m.role != 'assistant' %}{{ m.content }}"
            f"{{% else %}}{{% if m.reasoning_content %}}{thought}{{% endif %}}"
            f"{{% if m.content %}}{text}{{% endif %}}"
            f"{{% if m.tool_calls %}}{'' if self.drops_calls else calls}{{% endif %}}"
            "{% endif %}<eos>{% endfor %}{% if add_generation_prompt %}"
            f"<|im_start|>assistant<|im_middle|>{self.prompt}{{% endif %}}"
        )


def pairs(pair, between=""):
    """Strings go bare and other values as JSON, or sorted and between Gemma's quotes."""
    quote = '<|"|>' if '<|"|>' in pair else ""
    value = f"{{% if v is string %}}{quote}{{{{ v }}}}{quote}{{% else %}}{{{{ v }}}}{{% endif +%}}"
    body = pair.replace("city", "{{ k }}").replace(f"{quote}Oslo{quote}", value)
    loop = f"{body}{{% if not loop.last %}}{between}{{% endif %}}"
    items = "c.function.arguments" + (" | dictsort" if quote else ".items()")
    return pair, f"{{% for k, v in {items} %}}{loop}{{% endfor %}}"


def deepseek(name):
    return f"<{BAR}{name.replace(' ', '▁')}{BAR}>"


HERMES = f"<tool_call>\n{JSON_CALL}\n</tool_call>"
QWEN_PAIR = "<parameter=city>\nOslo\n</parameter>\n"
GLM_PAIR = "<arg_key>city</arg_key><arg_value>Oslo</arg_value>"
GEMMA_PAIR = 'city:<|"|>Oslo<|"|>'
DIALECTS = {
    "Llama 3": Dialect(("lowbit", None), JSON_CALL.replace("arguments", "parameters")),
    "Qwen3": Dialect(("hermes", "lowbit"), HERMES, ("", "\n", ""), None, THINK, MAY_THINK),
    "SmolLM3": Dialect(("hermes", "lowbit"), HERMES, markers=THINK, drops_calls=True),
    "Qwen3.5": Dialect(
        ("qwen3_coder", "qwen3"),
        f"<tool_call>\n<function=weather>\n{QWEN_PAIR}</function>\n</tool_call>",
        pair=pairs(QWEN_PAIR),
        markers=THINK,
        prompt=THINKS,
    ),
    "Mistral Small 3.2": Dialect(
        ("lowbit", None), f"[TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{ARGUMENTS}"
    ),
    "Ministral 3": Dialect(
        ("mistral", "lowbit"),
        f"[TOOL_CALLS]weather[ARGS]{ARGUMENTS}",
        markers=("[THINK]", "[/THINK]"),
    ),
    "Gemma 4": Dialect(
        ("gemma4", "lowbit"),
        f"<|tool_call>call:weather{{{GEMMA_PAIR}}}<tool_call|>",
        pair=(f"{{{GEMMA_PAIR}}}", "{{ '{' }}" + pairs(GEMMA_PAIR, ",")[1] + "}"),
        markers=("<|channel>thought\n", "<channel|>"),
    ),
    "DeepSeek-R1": Dialect(
        ("lowbit", "minimax_m2"),
        f"{deepseek('tool call begin')}function{deepseek('tool sep')}weather\n"
        f"```json\n{ARGUMENTS}\n```{deepseek('tool call end')}",
        (deepseek("tool calls begin"), "\n", deepseek("tool calls end")),
        markers=THINK,
        prompt="<think>",
        arguments="'' + c.function.arguments",
    ),
    "Kimi K2": Dialect(
        ("kimi_k2", "lowbit"),
        f"<|tool_call_begin|>functions.weather:0<|tool_call_argument_begin|>{ARGUMENTS}"
        "<|tool_call_end|>",
        ("<|tool_calls_section_begin|>", "", "<|tool_calls_section_end|>"),
        markers=THINK,
    ),
    "GLM-4.6": Dialect(
        ("glm47", "lowbit"),
        f"<tool_call>weather{GLM_PAIR}</tool_call>",
        pair=pairs(GLM_PAIR),
        markers=THINK,
        prompt=MAY_THINK,
    ),
    "LFM2": Dialect(
        ("lfm2", None),
        'weather(city="Oslo")',
        ("<|tool_call_start|>[", ", ", "]<|tool_call_end|>"),
        drops_calls=True,
    ),
    "Granite 3": Dialect(
        ("granite", None), JSON_CALL, ("<|tool_call|>[", ", ", "]"), drops_calls=True
    ),
    "one that vLLM lacks": Dialect(
        ("lowbit", "lowbit"),
        f'{{"step": 0, "tool": "weather", "input": {ARGUMENTS}}}',
        ("<|act|>[\n  ", ",\n  ", "\n]<|acted|>"),
        markers=("<|muse|>", "<|mused|>"),
        prompt="<|muse|>",
        around_answer=("<|say|>", "<|said|>"),
    ),
    "gpt-oss": Dialect(
        ("openai", "openai_gptoss"),
        "<|channel|>commentary to=functions.weather <|constrain|>json"
        f"<|message|>{ARGUMENTS}<|call|>",
        markers=("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
        around_answer=("<|channel|>final<|message|>", "<|return|>"),
    ),
}


def write_speaker(folder, dialect, template=None):
    """Returns a function that gives the script for a text. Its markers are control tokens."""
    template = template or dialect.template
    if dialect.parsers[0] == "openai":
        return _write_gpt_oss(folder)
    tokenizer = byte_tokenizer({})
    markers = MARKER.findall(template + dialect.thinking + dialect.call)
    tokenizer.add_tokens(sorted(set(markers)), special_tokens=True)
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

    def script(text):
        """A word that is not in this vocabulary is spelled out."""
        tokens = harmony.encode(text, allowed_special="all")
        parts = ([t] if t in said else tokenizer.encode(harmony.decode([t])) for t in tokens)
        return [token for part in parts for token in part]

    return script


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
