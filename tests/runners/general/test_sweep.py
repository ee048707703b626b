"""Current families, as tiny random models: each gets drafts, and transformers' own text.

`pytest tests/runners/general/test_sweep.py --all_families` takes every causal family that transformers has.
"""

import random

import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import gaudi_spec
from gaudi_spec.engine.engine import Engine
from gaudi_spec.models.checkpoint import is_decoder_only
from gaudi_spec.runners.base import Runner, Traits
from tests.support.tiny import VOCAB_SIZE
from tests.support.zoo import NOT_BUILT, OUTSIDE_OUR_LOOP, WITHOUT_DRAFTS, own_text, zoo_checkpoint, zoo_model

pytestmark = pytest.mark.filterwarnings("ignore")
CURRENT = [
    *("deepseek_v3", "glm4_moe", "minimax_m2", "ernie4_5_moe", "hunyuan_v1_moe", "hy_v3", "seed_oss", "cohere2"),
    *("deepseek_v32", "deepseek_v4", "glm_moe_dsa", "hy_v4", "minimax_m3_vl_text", "exaone4", "apertus", "afmoe"),
    *("qwen4_text", "qwen4_moe_text", "kimi_linear", "olmo_hybrid", "inkling_text", "inkling2_text", "bailing_hybrid"),
    *("nemotron_h", "granitemoehybrid", "falcon_h1", "mamba2", "jamba", "bamba", "falcon_mamba", "bloom"),
]
PROMPTS = [random.Random(length).choices(range(1, 300), k=length) for length in (2, 37)]


def pytest_generate_tests(metafunc):
    every = metafunc.config.getoption("all_families")
    metafunc.parametrize("family", [*filter(_decodes_text, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)] if every else CURRENT)


def _decodes_text(family):
    """A wrapper is tested as its language model."""
    config = family not in NOT_BUILT and transformers.AutoConfig.for_model(family)
    return config and is_decoder_only(config) and config.get_text_config() is config


class Guesser(Runner):
    """An assistant that knows the texts, by their first token, and is wrong about every third."""

    name = description = "guesser"
    vocab_size, max_context, weight_bytes = VOCAB_SIZE, 256, 1
    traits = Traits(copies_prefix=False)

    def __init__(self, texts):
        self._texts, self._rows = {text[0]: text + [0] * 4 for text in texts}, {}

    def _step(self, windows):
        self._rows |= {window.row: self._texts[window.tokens[0]] for window in windows if not window.start}
        slots = [(one.row, slot) for one in windows for slot in range(one.end - one.wanted + 1, one.end + 1)]
        tokens = [(self._rows[row][slot] + (slot % 3 == 0)) % VOCAB_SIZE for row, slot in slots]
        return 20 * torch.eye(VOCAB_SIZE)[tokens]

    cache_bytes = _allocate = _copy_prefix = lambda *_: 0


def test_a_family_gets_drafts_and_its_own_text_alone_and_in_an_uneven_batch(tmp_path, family):
    model = zoo_model(family)
    expected = [own_text(model, prompt, 8) for prompt in PROMPTS]
    loaded = gaudi_spec.load(zoo_checkpoint(tmp_path, model), device="cpu", threads=1)
    if family in OUTSIDE_OUR_LOOP:
        answers = loaded.generate(PROMPTS, batch_size=2, max_new_tokens=8, ignore_eos=True)
        assert [answer.token_ids for answer in answers] == [tokens for tokens, _ in expected]
        return
    guesser = Guesser([prompt + tokens for prompt, (tokens, _) in zip(PROMPTS, expected, strict=True)])
    engine = Engine(loaded.target, loaded.prompts, guesser)
    settings = {"max_new_tokens": 8, "ignore_eos": True, "num_assistant_tokens": 3, "logprobs": 0}
    answers = [engine.generate(PROMPTS[1], **settings)]
    engine.reset()
    answers += engine.generate(PROMPTS, batch_size=2, **settings)
    for answer, (tokens, logprobs) in zip(answers, [expected[1], *expected], strict=True):
        assert answer.token_ids == tokens
        assert answer.logprobs == pytest.approx(logprobs, abs=1e-3)
        assert answer.drafted == 0 if family in WITHOUT_DRAFTS else 0 < answer.accepted < answer.drafted
