"""What existing code passes to `generate` gives what transformers gives."""

import logging
import threading

import pytest
import torch
import transformers
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from gaudi_spec import Settings
from gaudi_spec.errors import InputError
from tests.support.tiny import tiny_model

pytestmark = pytest.mark.both_envs


class Recorder:
    """A streamer."""

    def __init__(self):
        self.events = []

    def put(self, value):
        self.events.append(value.tolist())

    def end(self):
        self.events.append("end")


class Counting(transformers.LogitsProcessor):
    """Keeps state: bans the best token at every third call."""

    def __init__(self):
        self.seen = []

    def __call__(self, input_ids, scores):
        self.seen.append(input_ids.tolist())
        if len(self.seen) % 3 == 0:
            scores[torch.arange(len(scores)), scores.argmax(-1)] = -torch.inf
        return scores


class Staggered(transformers.StoppingCriteria):
    """Keeps state, and tells rows apart: stops row r at call 3 + 4r."""

    def __init__(self):
        self.seen = []

    def __call__(self, input_ids, scores, **kwargs):
        self.seen.append(input_ids.tolist())
        return 3 + 4 * torch.arange(len(input_ids)) == len(self.seen)


def test_padded_batch_accepts_and_rejects_drafts(both, model, three):
    both(three, max_new_tokens=30)
    assert 0 < model.engine.statistics.accepted < model.engine.statistics.drafted


def test_rows_that_end_early_are_padded(both, reference, three):
    plain = reference.generate(**three, max_new_tokens=16, pad_token_id=0)[:, -16:]
    ours, _ = both(three, eos_token_id=[int(plain[0, 2]), int(plain[1, 6]), int(plain[2, 9])], pad_token_id=7)
    assert ours.shape[1] < three["input_ids"].shape[1] + 16
    assert ours[0, -1] == 7


def test_mask_is_inferred_from_the_pad_token(both, three):
    both({"inputs": three["input_ids"].masked_fill(three["attention_mask"] == 0, 5)}, pad_token_id=5)


def test_masked_tokens_inside_a_prompt_are_left_out(both, one):
    mask = one["attention_mask"].clone()
    mask[0, 1] = 0
    both(one | {"attention_mask": mask})


@pytest.mark.filterwarnings("ignore:Using the model-agnostic default")
@pytest.mark.parametrize(
    "arguments",
    [
        {"max_new_tokens": None},
        {"max_new_tokens": None, "max_length": 20},
        {"max_new_tokens": None, "max_length": 31},
        {"repetition_penalty": 1.8},
        {"no_repeat_ngram_size": 1},
        {"forced_eos_token_id": 9},
        {"encoder_repetition_penalty": 3.0},
        {"exponential_decay_length_penalty": (4, 1.6)},
        {"sequence_bias": [[[17], 4.0]]},
        {"suppress_tokens": list(range(100, 300)), "begin_suppress_tokens": list(range(50))},
        {"do_sample": True, "top_k": 1},
        {"do_sample": True, "top_k": None, "top_p": 1e-6, "temperature": 0.6},
        {"use_cache": False, "length_penalty": 1.0},
    ],
    ids=str,
)
def test_config_fields(both, one, arguments):
    both(one, **arguments)


def test_no_input_starts_from_the_first_token(both):
    both({})


@pytest.mark.parametrize("on_host", [{}, {"renormalize_logits": True}])
def test_minimum_length_and_bad_words(both, reference, three, on_host):
    plain = reference.generate(**three, max_new_tokens=16, pad_token_id=0)[:, -16:].tolist()
    both(three, eos_token_id=plain[0][2], min_new_tokens=8, **on_host)
    both(three, eos_token_id=plain[0][2], min_length=three["input_ids"].shape[1] + 8, **on_host)
    both(three, eos_token_id=plain[2][9], bad_words_ids=[plain[0][3:5], plain[1][2:3], plain[2][9:10]], **on_host)


def test_config_comes_from_the_model_or_by_position(model, reference, one):
    expected = reference.generate(**one, max_new_tokens=9, repetition_penalty=1.8)
    config = GenerationConfig(max_new_tokens=9, repetition_penalty=1.8)
    before = config.to_dict()
    assert torch.equal(model.generate(one["input_ids"], config), expected)
    assert config.to_dict() == before
    model.generation_config.update(max_new_tokens=9, repetition_penalty=1.8)
    assert torch.equal(model.generate(**one), expected)
    assert model.engine.statistics.requests == 2


def test_stateful_processor_sees_each_committed_token_once(both, one):
    made = [Counting(), Counting()]
    supply = iter(made)
    both(one, lambda: {"logits_processor": LogitsProcessorList([next(supply)])}, repetition_penalty=1.2)
    assert made[0].seen == made[1].seen


def test_unknown_processor_in_a_batch_goes_to_the_parent(model, reference, assistant, three, caplog):
    ours, theirs = Counting(), Counting()
    model.generate(**three, max_new_tokens=6, logits_processor=[ours], assistant_model=assistant)
    reference.generate(**three, max_new_tokens=6, logits_processor=[theirs])
    assert ours.seen == theirs.seen
    assert "without drafts: a batch with the logits processor Counting" in caplog.text


def test_row_wise_processors_keep_drafts_in_a_batch(both, three):
    both(three, logits_processor=LogitsProcessorList([transformers.NoRepeatNGramLogitsProcessor(2)]))
    both(three, prefix_allowed_tokens_fn=lambda row, ids: list(range(1 + 100 * row, 100 + 100 * row + len(ids) % 2)))


@pytest.mark.parametrize("inputs", ["one", "three"])
def test_stateful_criterion_sees_the_whole_batch_step_by_step(both, request, inputs):
    made = [Staggered(), Staggered()]
    supply = iter(made)
    both(request.getfixturevalue(inputs), lambda: {"stopping_criteria": StoppingCriteriaList([next(supply)])})
    assert made[0].seen == made[1].seen


def test_own_length_criterion_replaces_the_limit(both, one):
    ours, _ = both(one, stopping_criteria=StoppingCriteriaList([transformers.MaxLengthCriteria(40)]))
    assert ours.shape[1] == 40


def test_stop_string_inside_an_accepted_block(model, reference, tokenizer, three):
    plain = reference.generate(**three, max_new_tokens=16, pad_token_id=0)[0, -16:]
    stop = next(text for token in plain[2:] if (text := tokenizer.decode(token)).isascii() and text.isprintable())
    arguments = {"max_new_tokens": 16, "stop_strings": [stop], "tokenizer": tokenizer, "pad_token_id": 0}
    ours = model.generate(**three, **arguments, assistant_model=reference, num_assistant_tokens=15)
    assert torch.equal(ours, reference.generate(**three, **arguments))
    assert ours[0, -1] == 0
    rows = []
    assert torch.equal(
        model.generate(**three, **arguments, batch_size=1, on_token=lambda row, _: rows.append(row)), ours
    )
    assert rows.count(0) == int(ours[0, -16:].count_nonzero())


def test_max_time_stops(model, one):
    assert model.generate(**one, max_new_tokens=50, max_time=1e-9).shape[1] == one["input_ids"].shape[1] + 1


def test_streamer_gets_the_prompt_then_one_column_at_a_time(both, reference, three):
    made = [Recorder(), Recorder()]
    supply = iter(made)
    end = int(reference.generate(**three, max_new_tokens=4, pad_token_id=0)[1, -1])
    both(three, lambda: {"streamer": next(supply)}, eos_token_id=end)
    assert made[0].events == made[1].events


def test_iterator_streamer_on_another_thread(model, reference, assistant, tokenizer, one):
    streamer = transformers.TextIteratorStreamer(tokenizer, timeout=60)
    arguments = one | {"max_new_tokens": 12}
    threading.Thread(
        target=model.generate, kwargs=arguments | {"streamer": streamer, "assistant_model": assistant}
    ).start()
    assert "".join(streamer) == tokenizer.decode(reference.generate(**arguments)[0])


def test_streamer_is_ended_and_the_model_still_works_after_an_error(both, model, one):
    streamer = Recorder()
    with pytest.raises(ZeroDivisionError):
        model.generate(**one, max_new_tokens=4, streamer=streamer, logits_processor=[lambda input_ids, scores: 1 / 0])
    assert streamer.events[-1] == "end"
    both(one)


@pytest.mark.parametrize(
    "arguments", [{"repetition_penalty": 1.5}, {"do_sample": True, "top_k": 1, "temperature": 0.5}]
)
def test_scores_and_logits(both, model, one, arguments):
    ours, theirs = both(one, return_dict_in_generate=True, output_scores=True, output_logits=True, **arguments)
    torch.testing.assert_close(ours.scores, theirs.scores, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(ours.logits, theirs.logits, atol=1e-4, rtol=1e-4)
    assert model.compute_transition_scores(ours.sequences, ours.scores).shape == (1, 16)


def test_scores_of_a_batch(both, three):
    ours, theirs = both(three, return_dict_in_generate=True, output_scores=True)
    torch.testing.assert_close(ours.scores, theirs.scores, atol=1e-4, rtol=1e-4)
    assert ours.logits is None


def test_manual_seed_repeats_samples_with_any_assistant(model, assistant, three):
    def sample(state, **arguments):
        torch.manual_seed(state)
        return model.generate(**three, do_sample=True, temperature=0.8, top_p=0.9, max_new_tokens=12, **arguments)

    first = sample(1)
    assert torch.equal(sample(1, assistant_model=assistant, num_assistant_tokens=3), first)
    assert torch.equal(sample(1, return_dict_in_generate=True, output_scores=True).sequences, first)
    assert not torch.equal(sample(2), first)
    assert torch.equal(sample(3, seed=5), sample(4, seed=5))


def test_repeated_prompts_and_return_sequences_are_distinct_samples(model, one):
    prompt = one["input_ids"]
    sequences = model.generate(prompt.repeat(2, 1), do_sample=True, num_return_sequences=3, max_new_tokens=10, seed=0)
    assert torch.equal(sequences[:, : prompt.shape[1]], prompt.repeat(6, 1))
    assert len(set(map(tuple, sequences.tolist()))) == 6


def test_draft_length_is_taken_from_the_assistant_config(model, one):
    perfect = tiny_model()
    perfect.generation_config.num_assistant_tokens = 2
    model.generate(**one, max_new_tokens=13, assistant_model=perfect, prompt_lookup=False)
    assert (model.engine.statistics.rounds, model.engine.statistics.accepted) == (4, 8)


def test_prompt_lookup_num_tokens_turns_lookup_on(model, reference):
    prompt = torch.arange(1, 201)[None]
    arguments = {"max_new_tokens": 20, "pad_token_id": 0}
    ours = model.generate(prompt, **arguments, prompt_lookup_num_tokens=4, num_assistant_tokens=4)
    assert torch.equal(ours, reference.generate(prompt, **arguments))
    assert model.engine.statistics.drafted > 0


def test_optimum_habana_arguments(model, reference, one, caplog):
    class Profiler(list):
        def __getattr__(self, name):
            return lambda: self.append(name)

    caplog.set_level(logging.INFO)
    expected, times, profiler = reference.generate(**one, max_new_tokens=5), [], Profiler()
    arguments = {"lazy_mode": True, "hpu_graphs": True, "bucket_size": 32, "iteration_times": times}
    ours = model.generate(
        **one, max_new_tokens=5, eos_token_id=int(expected[0, -4]), ignore_eos=True, profiler=profiler, **arguments
    )
    assert torch.equal(ours, expected)
    assert len(times) == 5
    assert profiler == ["start", *["step"] * 5, "stop"]
    assert "bucket_size, hpu_graphs, lazy_mode." in caplog.text


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"num_beams": 2}, "beam search"),
        ({"guidance_scale": 2.0}, "guidance_scale"),
        ({"output_hidden_states": True, "return_dict_in_generate": True}, "output_hidden_states"),
        ({"attention_mask": torch.tensor([[1, 1, 0]])}, "prompts padded on the right"),
        ({"inputs_embeds": torch.ones(1, 3, 64)}, "inputs_embeds"),
    ],
    ids=["beams", "guidance", "hidden states", "right padding", "embeddings"],
)
def test_what_the_loop_does_not_serve_goes_to_the_parent(model, reference, assistant, caplog, arguments, reason):
    arguments = {"input_ids": torch.tensor([[4, 5, 6]]), "max_new_tokens": 5, **arguments}
    caplog.set_level("INFO")
    ours, theirs = model.generate(**arguments, assistant_model=assistant), reference.generate(**arguments)
    assert torch.equal(getattr(ours, "sequences", ours), getattr(theirs, "sequences", theirs))
    assert f": {reason}" in caplog.text
    assert "without drafts" in caplog.text or not {"num_beams", "guidance_scale"} & arguments.keys()
    assert model.engine is None


def test_full_context_is_reported(model, caplog):
    assert model.generate(torch.full((1, 250), 9), max_new_tokens=50, ignore_eos=True).shape[1] == 256
    assert "context is full" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"max_new_tokenz": 3}, "max_new_tokenz"),
        ({"stop_strings": ["a"]}, "needs the tokenizer"),
        ({"max_length": 2}, "leaves no room"),
        ({"attention_mask": torch.zeros(1, 3)}, "empty"),
        ({"attention_mask": torch.ones(1, 2)}, "attention_mask is"),
        ({"input_ids": "text"}, "takes token ids"),
        ({"input_ids": torch.tensor([4, 5])}, "prompts, tokens"),
        ({"input_ids": torch.tensor([[4, 999]])}, "outside the model's vocabulary"),
        ({"assistant_model": "gpt2"}, "assistant_model must be a causal"),
        ({"batch_size": 0}, "batch_size"),
        ({"input_ids": [[4], [5]], "batch_size": 1, "streamer": Recorder()}, "Drop batch_size"),
        ({"input_ids": [[4], [5]], "batch_size": 1, "stopping_criteria": [Staggered()]}, "Drop batch_size"),
        ({"num_beams": 2, "seed": 1}, "seed: only the assisted loop"),
        ({"settings": Settings(), "top_k": 3}, "leave out top_k"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments_are_named(model, arguments, message):
    with pytest.raises(ValueError if "max_new_tokenz" in arguments else InputError, match=message):
        model.generate(**{"input_ids": torch.tensor([[4, 5, 6]]), **arguments})
