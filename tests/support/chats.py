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
{% macro show(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ '{' }}\
{% for key in v %}{{ ',' if not loop.first }}{{ key }}:{{ show(v[key]) }}{% endfor %}}{% elif v is iterable %}[\
{% for one in v %}{{ ',' if not loop.first }}{{ show(one) }}{% endfor %}]{% else %}{{ v | tojson }}{% endif %}\
{% endmacro %}\
{% for tool in tools or [] %}<|tool>{{ tool.function.name }}<tool|>{% endfor %}{% for m in messages %}\
{% if m.role == 'tool' %}<|tool_response>{{ m.name }}:{{ m.content }}<tool_response|>{% else %}<|turn>\
{{ m.role | replace("assistant", "model") }}
{% for call in m.tool_calls or [] %}<|tool_call>call:{{ call.function.name }}{{ show(call.function.arguments) }}\
<tool_call|>{% endfor %}\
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


def _chatml(calls, tools="{{ tools | tojson if tools }}"):
    """`calls` writes the list `calls` of a message's functions."""
    return (
        tools + "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% if m.tool_calls %}"
        "{% set calls = m.tool_calls | map(attribute='function') | list %}"
        + calls
        + "{% endif %}<|im_end|>{% endfor %}"
        "{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
    )


def _each(call, between=""):
    return "{% for f in calls %}{{ " + repr(between) + " if not loop.first }}" + call + "{% endfor %}"


def _pairs(pair, between=""):
    return "{% for k, v in f.arguments.items() %}{{ " + repr(between) + " if not loop.first }}" + pair + "{% endfor %}"


_RAW = "{{ v if v is string else v | tojson }}"
_MISTRAL = """\
{% set turn = namespace(user=true) %}{{ tools | tojson if tools }}{% for m in messages %}\
{% if m.role == 'system' %}{{ m.content if loop.first else raise_exception('Too late') }}\
{% elif m.role == 'tool' %}[TOOL_RESULTS]{{ m.tool_call_id }}: {{ m.content }}[/TOOL_RESULTS]\
{% elif m.tool_calls %}{% for c in m.tool_calls %}{{ raise_exception('Nine') if c.id | length != 9 }}\
[TOOL_CALLS]{{ c.function.name }}[CALL_ID]{{ c.id }}[ARGS]{{ c.function.arguments | tojson }}{% endfor %}</s>\
{% else %}{{ raise_exception('Out of turn') if (m.role == 'user') != turn.user }}{% set turn.user = not turn.user %}\
{{ '[INST]' + m.content + '[/INST]' if m.role == 'user' else m.content + '</s>' }}{% endif %}{% endfor %}"""
_GLM = _each(
    "<tool_call>{{ f.name }}" + _pairs("<arg_key>{{ k }}</arg_key><arg_value>" + _RAW + "</arg_value>") + "</tool_call>"
)
_DEEPSEEK = "<|calls|>" + _each("<|call|>{{ f.name }}<|sep|>{{ '' + f.arguments }}<|/call|>") + "<|/calls|>"
_TYPED = '<~ML~arg name="{{ k }}" string="{{ (v is string) | tojson }}">' + _RAW + "</~ML~arg>\n"
_DSML = (
    "<~ML~calls>\n" + _each('<~ML~invoke name="{{ f.name }}">\n' + _pairs(_TYPED) + "</~ML~invoke>\n") + "</~ML~calls>"
)
_PYTHON = _each("{{ f.name }}(" + _pairs("{{ k }}={{ v | tojson }}", ", ") + ")", "\n")
# Their formats are known only from their templates. The last two leave calls to the text of a message.
DERIVED = {
    "mistral": Family(
        _MISTRAL, "</s>", "</s> [INST] [/INST] [TOOL_CALLS] [CALL_ID] [ARGS] [TOOL_RESULTS] [/TOOL_RESULTS]"
    ),
    "glm": Family(_chatml(_GLM), "<|im_end|>", _TURNS, f"{_TAGS} <arg_key> </arg_key> <arg_value> </arg_value>"),
    "deepseek": Family(
        _chatml(_DEEPSEEK, ""), "<|im_end|>", f"{_TURNS} <|calls|> <|/calls|> <|call|> <|/call|> <|sep|>"
    ),
    "dsml": Family(_chatml(_DSML), "<|im_end|>", _TURNS, "~ML~"),
    "olmo": Family(_chatml(f"<function_calls>{_PYTHON}</function_calls>"), "<|im_end|>", _TURNS),
    "lfm": Family(_chatml(""), "<|im_end|>", _TURNS, "<|tool_call_start|> <|tool_call_end|>"),
    "smollm3": Family(_chatml(""), "<|im_end|>", _TURNS, _TAGS),
}
EVERY_FAMILY = FAMILIES | DERIVED


def tool(name, strict=None, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)[:1]}
    return {"type": "function", "function": {"name": name, "parameters": parameters, "strict": strict}}


WEATHER = tool("weather", city={"type": "string"}, days={"type": "integer"})
TOOLS = [WEATHER, tool("time")]
ASKED = [{"role": "user", "content": "Hi"}]


@cache
def chat_tokenizer(name):
    family = EVERY_FAMILY[name]
    tokenizer = tiny_tokenizer(chat_template=family.template)
    tokenizer.add_tokens([AddedToken(one, special=True, normalized=False) for one in family.special.split()], True)
    tokenizer.add_tokens([AddedToken(one, normalized=False) for one in family.added.split()])
    return tokenizer


class Reciter(ToyRunner):
    """After any prompt it writes `script` as far as a mask lets it, and otherwise at random."""

    def __init__(self, vocab_size, script, **runner):
        super().__init__(table(vocab_size), **runner)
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
    script = tokenizer.encode(answer + EVERY_FAMILY[name].end) if isinstance(answer, str) else answer
    return toy_engine(Reciter(len(tokenizer), script), tokenizer=tokenizer, eos=(0,))
