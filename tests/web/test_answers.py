import json

import pytest
import torch

from gaudi_spec import Settings
from gaudi_spec.apis.spelling import token_bytes
from gaudi_spec.cli import main, serve
from gaudi_spec.cli.parser import Parser
from tests.support.tiny import sentencepiece_tokenizer, tiny_model, tiny_tokenizer
from tests.support.toy import ToyRunner, table, toy_engine
from tests.web.rig import serving

pytest.importorskip("fastapi")

TOKENIZER = tiny_tokenizer()


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize("temperature", [0, 0.9])
def test_streamed_and_whole_answers_equal_the_command_lines(api, tiny_target, tmp_path, chat, temperature):
    line = f"--runner native --threads 1 --no-ignore_eos --max_new_tokens 40 --do_sample --temperature {temperature}"
    line += " --top_p 0.9 --seed 5 --num_return_sequences 2" * bool(temperature) + " --use_chat_template" * chat
    assert (
        main(["generate", "--model", tiny_target, "--prompt", "A fox", "--output_dir", str(tmp_path), *line.split()])
        == 0
    )
    ids = json.loads((tmp_path / "results.json").read_text())["token_ids"]
    # A character that the end cuts short is left out.
    expected = [TOKENIZER.decode(one, skip_special_tokens=True).rstrip("\ufffd") for one in ids]
    assert all(expected) and len(set(expected)) == len(ids)

    ask = api.chat if chat else api.text
    fields = {"max_tokens": 40, "temperature": temperature, "top_p": 0.9, "seed": 5, "n": len(ids)}
    whole = ask("A fox", **fields)
    assert [choice.message.content if chat else choice.text for choice in whole.choices] == expected
    assert whole.usage.completion_tokens == sum(map(len, ids))
    streamed = [""] * len(ids)
    for chunk in ask("A fox", stream=True, **fields):
        (choice,) = chunk.choices
        streamed[choice.index] += choice.delta.content if chat else choice.text
    assert streamed == expected


def test_a_chat_stream_has_the_role_then_one_finish_reason_then_usage(api):
    *chunks, last = api.chat(max_tokens=12, stream=True, stream_options={"include_usage": True})
    assert chunks[0].choices[0].delta.role == "assistant"
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert {(chunk.id, chunk.object, chunk.usage) for chunk in chunks} == {(last.id, "chat.completion.chunk", None)}
    assert (last.choices, last.usage.completion_tokens) == ([], 12)
    assert api.ask("/v1/completions", {"prompt": "a", "stream": True})[1].endswith("\n\ndata: [DONE]\n\n")


def test_the_clients_stream_helper_rebuilds_the_whole_answer(api):
    fields = {"messages": [{"role": "user", "content": "Hi"}], "seed": 1, "n": 2, "logprobs": True}
    fields["stop"] = list("abcdefgh")  # the helper raises for an answer that ends by length
    with api.client.chat.completions.stream(model="tiny", **fields) as stream:
        rebuilt = stream.get_final_completion()
    for choice, expected in zip(rebuilt.choices, api.chat(temperature=1, **fields).choices, strict=True):
        assert (choice.message.content, choice.logprobs) == (expected.message.content, expected.logprobs)


def test_no_part_of_a_stop_string_is_sent(api, alone):
    text = alone("The quick", max_new_tokens=40).text
    stop = next(text[at : at + 3] for at in range(8, len(text)) if text.find(text[at : at + 3]) == at)
    (choice,) = api.text(max_tokens=40, stop=stop).choices
    assert (choice.text, choice.finish_reason) == (text[: text.find(stop)], "stop")
    chunks = api.text(max_tokens=40, stop=["never", stop], stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == choice.text


def test_usage_counts_accepted_and_rejected_drafts(api, load_pair):
    expected = load_pair().generate("Rejected slots", max_new_tokens=60, num_assistant_tokens=3)
    before = api.metric("accepted_tokens_total")
    usage = api.text("Rejected slots", max_tokens=60).usage
    drafts = usage.completion_tokens_details
    assert drafts.accepted_prediction_tokens == expected.accepted > 0
    assert drafts.rejected_prediction_tokens == expected.drafted - expected.accepted > 0
    assert usage.total_tokens == len(expected.request.prompt_ids) + len(expected.token_ids)
    assert api.metric("accepted_tokens_total") == before + expected.accepted
    plain = api.text("Rejected slots", extra_body={"num_assistant_tokens": 0}).usage.completion_tokens_details
    assert (plain.accepted_prediction_tokens, plain.rejected_prediction_tokens) == (0, 0)


@pytest.mark.parametrize("asked", [None, True])
def test_one_clients_answer_drafts_for_another_only_if_the_server_was_asked(load_pair, asked):
    with serving(load_pair(), drafting=Settings(num_assistant_tokens=3, past_answers=asked)) as api:
        first, second = (api.text("Rejected slots", max_tokens=60).usage.completion_tokens_details for _ in range(2))
    assert (second.accepted_prediction_tokens != first.accepted_prediction_tokens) == bool(asked)


def test_log_probabilities_are_the_targets(api, alone):
    messages = [{"role": "user", "content": "Hello"}]
    expected = alone(messages, max_new_tokens=20)
    ids = [*expected.request.prompt_ids, *expected.token_ids]
    logprobs = tiny_model()(torch.tensor([ids[:-1]])).logits[0, -20:].log_softmax(-1)

    (choice,) = api.chat(messages, max_tokens=20, logprobs=True, top_logprobs=3).choices
    entries = choice.logprobs.content
    tops = torch.tensor([[other.logprob for other in entry.top_logprobs] for entry in entries])
    assert torch.allclose(tops, logprobs.topk(3).values, atol=2e-2)
    assert [entry.logprob for entry in entries] == [entry.top_logprobs[0].logprob for entry in entries]
    assert bytes(byte for entry in entries for byte in entry.bytes).decode(errors="replace").startswith(expected.text)

    fields = {"prompt": list(expected.request.prompt_ids), "max_tokens": 20, "logprobs": 0}
    whole = api.text(**fields).choices[0].logprobs
    assert whole.token_logprobs == [entry.logprob for entry in entries]
    assert whole.top_logprobs == [{entry.token: entry.logprob} for entry in entries]
    chunks = [chunk.choices[0].logprobs for chunk in api.text(stream=True, **fields)]
    assert [offset for chunk in chunks for offset in chunk.text_offset] == whole.text_offset
    words = [(token, at) for token, at in zip(whole.tokens, whole.text_offset, strict=True) if token.strip().isalpha()]
    assert words and all(token in expected.text[at : at + len(token) + 1] for token, at in words)


@pytest.mark.parametrize(("tokenizer", "lead"), [(TOKENIZER, ""), (sentencepiece_tokenizer(), " ")])
def test_the_bytes_of_tokens_add_up_to_the_text(tokenizer, lead):
    text = "a ab  b\n\u00ad\u2028 é 🙂 漢"
    assert b"".join(token_bytes(tokenizer, token) for token in tokenizer.encode(text)) == (lead + text).encode()
    assert token_bytes(tokenizer, len(tokenizer) + 5) == b""


def test_the_end_of_text_token_is_counted_but_not_shown(toy):
    first, second = toy.target.greedy([5, 6], 2)
    toy.prompts = type(toy.prompts)(TOKENIZER, 64, (second,))
    with serving(toy) as api:
        answer = api.text([5, 6], logprobs=0)
        assert api.text([5, 6], extra_body={"ignore_eos": True}).usage.completion_tokens == 16
        assert api.text([5, 6], extra_body={"min_tokens": 4}).usage.completion_tokens > 4
    (choice,) = answer.choices
    assert (choice.finish_reason, answer.usage.completion_tokens) == ("stop", 2)
    assert choice.logprobs.tokens == [token_bytes(TOKENIZER, first).decode(errors="backslashreplace")]


def test_choices_of_several_prompts_come_in_order(api, alone):
    answer = api.text(["The quick", "A cheap", "The quick"], n=2, temperature=1, seed=3)
    texts = [choice.text for choice in answer.choices]
    assert [choice.index for choice in answer.choices] == list(range(6))
    assert len(set(texts)) == 6
    assert texts[2] == alone("A cheap", do_sample=True, seed=3, max_new_tokens=16).text
    assert answer.usage.prompt_tokens == len(TOKENIZER.encode("The quick") * 2 + TOKENIZER.encode("A cheap"))


def test_requests_without_a_seed_differ(api):
    assert len({api.text(temperature=2, max_tokens=30).choices[0].text for _ in range(3)}) == 3


@pytest.mark.parametrize("setting", [{"top_k": 2}, {"min_p": 0.7}, {"repetition_penalty": 5.0}])
def test_further_sampling_settings_take_effect(api, alone, setting):
    usual = {"do_sample": True, "seed": 2, "max_new_tokens": 40}
    text = api.text(temperature=1, seed=2, max_tokens=40, extra_body=setting).choices[0].text
    assert alone("The quick", **usual).text != text == alone("The quick", **usual, **setting).text


def test_a_conversation_reuses_its_cache_while_others_come_and_go(api, alone):
    messages = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": "Tell me of foxes."}]
    first = api.chat(messages, max_completion_tokens=8)
    api.text("Something else")
    more = [{"type": "text", "text": "More"}, {"type": "text", "text": "please"}]
    second = api.chat([*messages, first.choices[0].message, {"role": "user", "content": more}], max_tokens=8)
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens
    messages[0]["role"] = "system"
    messages += [
        {"role": "assistant", "content": first.choices[0].message.content},
        {"role": "user", "content": "More\nplease"},
    ]
    assert second.choices[0].message.content == alone(messages, max_new_tokens=8).text


def test_a_chat_without_a_limit_ends_with_the_context(api):
    answer = api.chat(extra_body={"ignore_eos": True})
    assert (answer.choices[0].finish_reason, answer.usage.total_tokens) == ("length", 256)


@pytest.mark.parametrize(("flags", "drafts"), [([], True), (["--no-prompt_lookup"], False)])
def test_lookup_drafts_unless_it_is_turned_off(flags, drafts):
    parser = Parser()
    serve.add_arguments(parser)
    options = serve.read_options(parser.parse_args(["--model", "absent", "--num_assistant_tokens", "3", *flags]))
    with serving(toy_engine(ToyRunner(table(320), memory=1), tokenizer=TOKENIZER), drafting=options.drafting) as api:
        assert bool(api.text(max_tokens=80).usage.completion_tokens_details.accepted_prediction_tokens) == drafts


def test_the_model_is_listed(api):
    (model,) = api.client.models.list()
    assert (model.id, model.max_model_len) == ("tiny", 256)
    assert api.client.models.retrieve("tiny") == model
    assert api.ask("/health") == (200, {"status": "ok"})
