"""Loading, shapes and refusals."""

import random
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import gaudi_spec
from gaudi_spec.errors import GaudiSpecError, InputError, UnsupportedError
from gaudi_spec.options import LoadOptions
from gaudi_spec.runners.base import Window
from gaudi_spec.runners.torch.backend import TorchBackend
from gaudi_spec.runners.torch.cache import Cursor
from gaudi_spec.runners.torch.self_check import self_check
from gaudi_spec.runners.torch.shapes import SPARE, CardShapes, FixedShapes
from tests.support.slots import check_against, family_model, fixed_runner
from tests.support.tiny import greedy_reference, tiny_checkpoint, tiny_model

OPTIONS = LoadOptions(device="cpu")
PROMPT = [5, 6, 7, 8, 9]


def decode(folder, assistant=None, prompt=PROMPT, count=12, **options):
    engine = gaudi_spec.load(folder, assistant, runner="torch", device="cpu", **options)
    drafts = 4 if assistant else 0
    return engine.generate(prompt, max_new_tokens=count, ignore_eos=True, num_assistant_tokens=drafts)


@pytest.mark.parametrize("assistant", [False, True])
@pytest.mark.parametrize("rows", [1, 3, 20])
@pytest.mark.parametrize("kind", [FixedShapes, CardShapes])
def test_warm_up_meets_every_shape_that_decoding_needs(kind, rows, assistant):
    shapes, draw = kind(rows, 1100, assistant), random.Random(0)
    known = set(shapes.to_warm_up())
    for _ in range(300):
        widths = [draw.randint(1, draw.choice([2, 16, 70, 256])) for _ in range(draw.randint(1, rows))]
        windows = [
            Window(
                row,
                draw.randint(0, 1100 - width),
                list(range(width)),
                1 if assistant else min(width, draw.choice([1, 16])),
            )
            for row, width in enumerate(widths)
        ]
        read = {window.row: [] for window in windows}
        for part in shapes.passes(windows):
            width, wanted = max(len(one.tokens) for one in part), sum(one.wanted for one in part)
            shape = shapes.fit(len(part), width, wanted, max(one.end for one in part))
            assert shape in known
            assert (
                shape.width - min(len(one.tokens) for one in part) <= SPARE >= shape.width * (shape.batch > len(part))
            )
            for one in part:
                read[one.row] += one.tokens
        assert list(read.values()) == [window.tokens for window in windows]


@pytest.mark.parametrize(("rows", "capacity", "counts"), [(1, 256, [8, 6]), (8, 4096, [91, 34]), (32, 8192, [201, 78])])
def test_a_card_warms_up_few_steps_of_its_target_and_its_assistant(rows, capacity, counts):
    assert [len(CardShapes(rows, capacity, assistant, True, 63).to_warm_up()) for assistant in (False, True)] == counts


def test_a_short_cache_gets_no_wide_prompt_shapes():
    assert [shape.width for shape in FixedShapes(1, 128).to_warm_up()] == [1, 2, 4, 8, 16, 64, 128]


def test_padding_leaves_the_slots_after_a_window_alone():
    runner, text = fixed_runner(tiny_model()), list(range(1, 41))
    runner.reserve(2, 40)
    first = runner.step([Window(0, 0, text, 1)])
    runner.step([Window(0, 3, text[3:6], 3)])
    runner.step([Window(1, 0, text[:17], 1)])
    torch.testing.assert_close(runner.step([Window(0, 39, text[39:], 1)]), first)


@pytest.mark.both_envs
def test_drafts_cross_the_longrope_switch_as_transformers_does(tmp_path):
    family_model("phi3-longrope").save_pretrained(tmp_path)
    folder, prompt = tmp_path, list(range(1, 31))
    transformers.AutoTokenizer.from_pretrained(tiny_checkpoint(tmp_path / "other")).save_pretrained(folder)
    answer = decode(folder, folder, prompt, 25)
    assert answer.token_ids == greedy_reference(family_model("phi3-longrope"), prompt, 25)
    assert answer.accepted > 0


@pytest.mark.both_envs
def test_an_unlisted_family_proves_itself_and_runs():
    model = tiny_model("stablelm")
    check_against(model, TorchBackend().from_model(model, OPTIONS, "none"), random.Random(0))


@pytest.mark.parametrize("dropped", ["cache", "position_ids"])
def test_custom_code_that_ignores_our_cache_or_positions_is_turned_away(dropped):
    class Custom(transformers.LlamaForCausalLM):
        def forward(self, cache=None, **keywords):
            if dropped == "cache":
                return super().forward(input_ids=keywords["input_ids"])
            return super().forward(cache=cache, **keywords | {"position_ids": None})

    model = tiny_model()
    model.__class__ = Custom
    with pytest.raises(UnsupportedError, match="rolled back"):
        TorchBackend().from_model(model, OPTIONS, "none")


@pytest.mark.both_envs
@pytest.mark.parametrize(
    "family", ["mamba", "jamba", "bamba", "granitemoehybrid", "recurrent_gemma", "rwkv", "bloom", "gpt_neo"]
)
def test_state_that_cannot_be_rolled_back_is_seen_in_the_config(family):
    with pytest.raises(UnsupportedError, match=family):
        TorchBackend().check(transformers.AutoConfig.for_model(family), OPTIONS, "none")


@pytest.mark.parametrize(
    ("family", "changes", "quantize", "message"),
    [
        ("llama", {}, "int8", "no int8 weights"),
        ("llama", {"attn_implementation": "flash_attention_2"}, "none", "eager or sdpa"),
        ("gemma2", {"attn_implementation": "sdpa"}, "none", "cap on attention"),
    ],
)
def test_what_the_runner_cannot_honour_is_refused(family, changes, quantize, message):
    with pytest.raises(InputError, match=message):
        TorchBackend().check(transformers.AutoConfig.for_model(family), replace(OPTIONS, **changes), quantize)


@pytest.mark.both_envs
def test_gemma2_keeps_its_cap_on_scores_where_sdpa_is_the_default():
    runner = TorchBackend().from_model(family_model("gemma2", attn_implementation=None), OPTIONS, "none")
    check_against(family_model("gemma2"), runner, random.Random(0))


@pytest.mark.both_envs
def test_a_missing_tensor_is_an_error_and_not_random_weights(tmp_path):
    file = tmp_path / "model.safetensors"
    tiny_checkpoint(tmp_path)
    kept = {name: tensor.clone() for name, tensor in load_file(file).items() if "1.mlp.up_proj" not in name}
    save_file(kept, file, {"format": "pt"})
    with pytest.raises(GaudiSpecError, match="up_proj"):
        decode(tmp_path)


@pytest.mark.both_envs
def test_an_adapter_is_merged_into_the_target_alone(tmp_path, tiny_target):
    import peft

    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(tiny_model(), config).eval()
    adapted.save_pretrained(tmp_path / "lora")
    answer = decode(tiny_target, tiny_target, peft_model=str(tmp_path / "lora"))
    assert answer.token_ids == greedy_reference(adapted, PROMPT, 12) != greedy_reference(tiny_model(), PROMPT, 12)
    assert answer.accepted < answer.drafted

    prompt_tuning = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    peft.get_peft_model(tiny_model(), prompt_tuning).save_pretrained(tmp_path / "prompt")
    with pytest.raises(InputError, match="cannot be merged"):
        decode(tiny_target, peft_model=str(tmp_path / "prompt"))


def test_torch_compile_takes_the_step_as_one_graph_for_each_shape(monkeypatch):
    graphs, compile_ = [], torch.compile

    def backend(graph, inputs):  # inductor takes minutes here
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda step, **keywords: compile_(step, backend=backend, **keywords))
    runner = TorchBackend().from_model(tiny_model(num_hidden_layers=1), replace(OPTIONS, torch_compile=True), "none")
    before = runner.compilations
    assert self_check(runner).passed
    assert len(graphs) == runner.compilations - before == 3


@pytest.mark.parametrize("shift", [-1, 1])
def test_windows_one_slot_off_fail_the_self_check_even_at_float8s_tolerance(monkeypatch, shift):
    runner, move = fixed_runner(tiny_model()), Cursor.move
    runner.precision = "float8"
    assert self_check(runner).passed
    monkeypatch.setattr(
        Cursor, "move", lambda self, rows, slots, *rest: move(self, rows, slots + shift * (slots.shape[1] == 4), *rest)
    )
    verdict = self_check(runner)
    assert not verdict._replace(error=0).passed


def test_float8_is_checked_on_the_models_own_text(monkeypatch):
    model, read = tiny_model(), []
    runner = fixed_runner(model)
    runner.precision, step = "float8", runner.step
    monkeypatch.setattr(runner, "step", lambda windows: read.append(windows[0].tokens) or step(windows))
    assert self_check(runner).tolerance == 0.2
    likely = model(torch.tensor(read[:1])).logits[0].topk(8).indices.tolist()
    assert all(token in best for token, best in zip(read[0][1:], likely, strict=False))
