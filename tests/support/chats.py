"""A small template and tokenizer in the shape of each family's, and a model that says what it is told to."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from tokenizers import AddedToken

from tests.support.tiny import tiny_tokenizer
from tests.support.toy import ToyRunner, table, toy_engine

_CHATML = """\
{% if tools %}<|im_start|>system
{{ tools | tojson }}<|im_end|>
{% endif %}{% for m in messages %}<|im_start|>{{ 'user' if m.role == 'tool' else m.role }}
{{ '<tool_response>' + m.content + '</tool_response>' if m.role == 'tool' else m.content }}\
{% for call in m.tool_calls or [] %}{{ '<tool_call>\\n' }}CALL{{ '\\n</tool_call>' }}{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
OPENING{% endif %}"""
_QWEN = _CHATML.replace("CALL", "{{ call.function | tojson }}").replace(
    "OPENING", "{{ '<think>\\n\\n</think>\\n\\n' if enable_thinking is false else '' }}"
)
_QWEN_XML = _CHATML.replace(
    "CALL",
    "<function={{ call.function.name }}>\n{% for key, value in call.function.arguments.items() %}"
    "<parameter={{ key }}>\n{{ value }}\n</parameter>\n{% endfor %}</function>",
).replace("OPENING", "{{ '<think>\\n' if enable_thinking else '<think>\\n\\n</think>\\n\\n' }}")
_SMOL = """\
{% if messages[0].role != 'system' %}<|im_start|>system
A model named SmolLM<|im_end|>
{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}
{{ m.content }}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
_LLAMA = """\
{% if tools is not none %}<|start_header_id|>system<|end_header_id|>{{ tools | tojson }}<|eot_id|>{% endif %}\
{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>{% if 'tool_calls' in m %}\
{{ raise_exception('One call a turn') if m.tool_calls | length != 1 else '' }}{% set f = m.tool_calls[0].function %}\
{{ {'name': f.name, 'parameters': f.arguments} | tojson }}{% else %}{{ m.content | trim }}{% endif %}<|eot_id|>\
{% endfor %}{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>{% endif %}"""
_GEMMA = """\
{% for tool in tools or [] %}<|tool>{{ tool.function.name }}<tool|>{% endfor %}{% for m in messages %}\
{% if m.role == 'tool' %}<|tool_response>{{ m.name }}:{{ m.content }}<tool_response|>{% else %}<|turn>{{ m.role }}
{% for call in m.tool_calls or [] %}<|tool_call>call:{{ call.function.name }}{}<tool_call|>{% endfor %}\
{{ m.content }}{{ '' if m.tool_calls else '<turn|>' }}{% endif %}{% endfor %}\
{% if add_generation_prompt and messages[-1].role != 'tool' %}<|turn>model
{% endif %}"""
_HARMONY = """\
<|start|>system<|message|>Effort: {{ reasoning_effort or 'medium' }} {{ tools | tojson }}<|end|>\
{% for m in messages %}{% if 'tool_calls' in m %}\
{{ '<|start|>assistant<|channel|>analysis<|message|>' + m.thinking + '<|end|>' if m.thinking }}\
{% set f = m.tool_calls[0].function %}<|start|>assistant to=functions.{{ f.name }}<|channel|>commentary json<|message|>\
{{ f.arguments | tojson }}<|call|>{% elif m.role == 'assistant' %}<|start|>assistant<|channel|>final<|message|>\
{{ m.content }}{{ '<|return|>' if loop.last and not add_generation_prompt else '<|end|>' }}\
{% else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}\
{% if add_generation_prompt %}<|start|>assistant{% endif %}"""


@dataclass(frozen=True)
class Family:
    template: str
    end: str
    special: str
    added: str = ""  # tokens that are not marked special


_TURNS, _TAGS = "<|im_start|> <|im_end|>", "<think> </think> <tool_call> </tool_call> <tool_response> </tool_response>"
FAMILIES = {
    "qwen": Family(_QWEN, "<|im_end|>", _TURNS, _TAGS),
    "qwen_xml": Family(_QWEN_XML, "<|im_end|>", _TURNS, _TAGS),
    "hermes": Family(_QWEN, "<|im_end|>", _TURNS),  # its markers are ordinary text
    "smollm": Family(_SMOL, "<|im_end|>", _TURNS),
    "llama": Family(_LLAMA, "<|eot_id|>", "<|start_header_id|> <|end_header_id|> <|eot_id|> <|eom_id|> <|python_tag|>"),
    "gemma": Family(
        _GEMMA,
        "<turn|>",
        '<|turn> <turn|> <|channel> <channel|> <|tool> <tool|> <|tool_call> <tool_call|> <|"|> <|tool_response> '
        "<tool_response|>",
    ),
    "harmony": Family(
        _HARMONY, "<|return|>", "<|start|> <|end|> <|message|> <|channel|> <|constrain|> <|call|> <|return|>"
    ),
}


def tool(name, strict=None, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)[:1]}
    return {"type": "function", "function": {"name": name, "parameters": parameters, "strict": strict}}


WEATHER = tool("weather", city={"type": "string"}, days={"type": "integer"})
TOOLS = [WEATHER, tool("time")]
ASKED = [{"role": "user", "content": "Hi"}]


@cache
def chat_tokenizer(name):
    family = FAMILIES[name]
    tokenizer = tiny_tokenizer(chat_template=family.template)
    tokenizer.add_tokens([AddedToken(one, special=True, normalized=False) for one in family.special.split()], True)
    tokenizer.add_tokens([AddedToken(one, normalized=False) for one in family.added.split()])
    return tokenizer


class Reciter(ToyRunner):
    """After any prompt it writes `script` as far as a mask lets it, and otherwise at random."""

    def __init__(self, vocab_size, script):
        super().__init__(table(vocab_size))
        self.script, self.start = script, None

    def next_logits(self, ids):
        self.start = len(ids) if self.start is None else self.start
        logits, said = np.array(super().next_logits(ids)), len(ids) - self.start
        if ids[self.start :] == self.script[:said]:
            logits[self.script[said : said + 1]] = 100
        return logits


def reciting(name, answer):
    """An engine for one request. Like a base model's, its checkpoint ends only at <|endoftext|>."""
    tokenizer = chat_tokenizer(name)
    script = tokenizer.encode(answer + FAMILIES[name].end) if isinstance(answer, str) else answer
    return toy_engine(Reciter(len(tokenizer), script), tokenizer=tokenizer, eos=(0,))
