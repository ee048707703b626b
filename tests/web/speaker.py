"""A server whose model says what a test tells it to, in Qwen's format, and one conversation with tools."""

from contextlib import contextmanager

from tests.support.chats import reciting
from tests.web.rig import serving

QUESTION = [{"role": "user", "content": "Is it dry?"}]
WEATHER = {
    "name": "weather",
    "description": "Today's.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
}
CITIES = [{"city": "Oslo"}, {"city": "Łódź"}]
CALLS = "<think>\nTwo cities.\n</think>\n\nLet me look." + "".join(
    f'\n<tool_call>\n{{"name": "weather", "arguments": {{"city": "{one["city"]}"}}}}\n</tool_call>' for one in CITIES
)
_ANSWERED = [
    *QUESTION,
    {
        "role": "assistant",
        "content": "Let me look.",
        "reasoning_content": "Two cities.",
        "tool_calls": [{"function": {"name": "weather", "arguments": one}} for one in CITIES],
    },
    *[{"role": "tool", "content": "Rain"}] * 2,
]


@contextmanager
def speaking():
    """The API, with `say`, with `heard` for the latest prompt, and with the prompt that follows CALLS and results."""
    engine = reciting("qwen", "")
    tokenizer, model = engine.tokenizer, engine.target
    with serving(engine, max_context=1000) as api:
        dispatcher = api.running.service._worker
        submit = dispatcher.submit

        def listen(order):
            model.start, api.heard = len(order.requests[0].prompt_ids), tokenizer.decode(order.requests[0].prompt_ids)
            submit(order)

        def say(text):
            model.script = tokenizer.encode(f"{text}<|im_end|>")

        dispatcher.submit, api.say = listen, say
        tools = [{"type": "function", "function": WEATHER}]
        api.second_prompt = tokenizer.apply_chat_template(_ANSWERED, tools, add_generation_prompt=True, tokenize=False)
        yield api
