"""Whatever PEFT saves gives the tokens of PEFT's own unmerged model on every runner, or is refused."""

import json
import random
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import gaudi_spec
from gaudi_spec.errors import InputError
from tests.support.fuzz import spoiled
from tests.support.tiny import VOCAB_SIZE, greedy_reference, tiny_checkpoint, tiny_model, tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore")
PROMPT = [5, 6, 7, 40, 41]
LAYERS = ["q_proj", "v_proj", "up_proj"]


def lora(**options):
    return "LoraConfig", {"r": 4, "lora_alpha": 8, "target_modules": LAYERS} | options


MERGED = {  # a name, and the config's class, its options and the model's
    "lora": (*lora(), {}),
    "rslora": (*lora(use_rslora=True, rank_pattern={"v_proj": 2}, alpha_pattern={"q_proj": 3}), {}),
    "dora": (*lora(use_dora=True), {}),
    "pissa": (*lora(init_lora_weights="pissa"), {}),
    "olora": (*lora(init_lora_weights="olora"), {}),
    "bias": (*lora(bias="all"), {"family": "qwen2"}),
    "lora_bias": (*lora(lora_bias=True, target_modules=["v_proj"]), {"family": "qwen2"}),
    "conv1d": (*lora(target_modules=["c_attn"], fan_in_fan_out=True), {"family": "gpt2"}),
    "modules_to_save": (*lora(modules_to_save=["lm_head", "norm"]), {}),
    "saved head of a tied model": (*lora(modules_to_save=["lm_head"]), {"tie_word_embeddings": True}),
    "on a tied embedding": (*lora(target_modules=["embed_tokens", "v_proj"]), {"tie_word_embeddings": True}),
    "on a tied head": (*lora(target_modules=["lm_head", "v_proj"]), {"tie_word_embeddings": True}),
    "trainable tokens": (*lora(trainable_token_indices=[5, 41]), {}),
    "tied trainable tokens": (*lora(trainable_token_indices=[5, 41]), {"tie_word_embeddings": True}),
    "replicated layers": (*lora(layer_replication=[(0, 2), (1, 2)]), {}),
    "ia3": ("IA3Config", {"target_modules": ["v_proj", "down_proj"], "feedforward_modules": ["down_proj"]}, {}),
    "loha": ("LoHaConfig", {"target_modules": LAYERS}, {}),
    "vera": ("VeraConfig", {"r": 64, "d_initial": 3.0, "target_modules": LAYERS}, {}),
    "layer norms": ("LNTuningConfig", {"target_modules": ["input_layernorm"]}, {}),
}
REFUSED = {
    "prompt tuning": ("PromptTuningConfig", {"num_virtual_tokens": 2}, "adds learned tokens"),
    "adaption prompt": ("AdaptionPromptConfig", {"adapter_len": 2, "adapter_layers": 1}, "adds learned tokens"),
    "alora": (*lora(alora_invocation_tokens=[40, 41]), "invocation tokens"),
    "a bias where the model has none": (*lora(lora_bias=True), "cannot be merged"),
    "fast pissa": (*lora(init_lora_weights="pissa_niter_4"), "at random"),
    "a classifier": (*lora(task_type="SEQ_CLS"), "trained for SEQ_CLS"),
}


def train(model, folder, kind="LoraConfig", options=None, **saving):
    """Save an adapter whose every trainable tensor has moved, and return PEFT's model."""
    torch.manual_seed(0)
    try:
        config = getattr(peft, kind)(**{"task_type": "CAUSAL_LM"} | (options or lora()[1]))
    except TypeError:
        pytest.skip(f"peft {peft.__version__} lacks this option")
    adapted = peft.get_peft_model(model, config)
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    adapted.save_pretrained(folder, **saving)
    return adapted.eval()


def tokens(model, prompt=PROMPT, **options):
    return gaudi_spec.load(model, device="cpu", **options).generate(prompt, max_new_tokens=8, ignore_eos=True).token_ids


@pytest.fixture
def adapter(tmp_path):
    """A LoRA for the tiny target, and its tokens."""
    return tmp_path / "lora", greedy_reference(train(tiny_model(), tmp_path / "lora"), PROMPT, 8)


@pytest.mark.parametrize("name", MERGED)
def test_every_runner_gives_the_tokens_of_pefts_unmerged_model(tmp_path, name):
    kind, options, config = MERGED[name]
    base = tiny_checkpoint(tmp_path / "base", **config)
    train(tiny_model(**config), tmp_path / "adapter", kind, options)
    expected = greedy_reference(peft.PeftModel.from_pretrained(tiny_model(**config), tmp_path / "adapter"), PROMPT, 8)
    assert expected != greedy_reference(tiny_model(**config), PROMPT, 8)
    for runner in ("native", "torch", "stock"):
        assert tokens(base, peft_model=tmp_path / "adapter", runner=runner) == expected, runner


@pytest.mark.parametrize("name", REFUSED)
def test_an_adapter_that_is_more_than_weights_is_refused(tmp_path, tiny_target, name):
    kind, options, reason = REFUSED[name]
    train(tiny_model(), tmp_path, kind, options)
    with pytest.raises(InputError, match=reason):
        tokens(tiny_target, peft_model=tmp_path)


@pytest.mark.both_envs
def test_a_merge_that_changes_the_model_is_refused(tiny_target, adapter, monkeypatch):
    monkeypatch.setattr(peft.tuners.lora.Linear, "merge", lambda *_, **__: None)
    with pytest.raises(InputError, match="moves the logits"):
        tokens(tiny_target, peft_model=adapter[0])


def test_rounding_in_bfloat16_is_not_taken_for_a_wrong_merge(tiny_target, adapter):
    assert tokens(tiny_target, peft_model=adapter[0], bf16=True, runner="torch")[0] == adapter[1][0]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda key: key.replace("base_model.model.", "base_model.model.wrapper."), "no place"),
        (lambda key: None if "layers.1" in key else key, "lacks 6 tensors"),
    ],
)
def test_tensors_that_do_not_match_the_model_are_refused(tiny_target, adapter, change, reason):
    file = adapter[0] / "adapter_model.safetensors"
    save_file({change(key): value.clone() for key, value in load_file(file).items() if change(key)}, file)
    with pytest.raises(InputError, match=reason):
        tokens(tiny_target, peft_model=adapter[0])


@pytest.mark.both_envs
@pytest.mark.parametrize("runner", ["native", "torch", "stock"])
def test_an_adapter_beside_the_weights_is_refused_until_the_user_says_which_it_is(tiny_target, adapter, runner):
    folder, expected = adapter
    shutil.copytree(tiny_target, folder, dirs_exist_ok=True)
    with pytest.raises(InputError, match="holds an adapter beside its weights"):
        tokens(folder, runner=runner)
    assert tokens(folder, runner=runner, peft_model="none") == greedy_reference(tiny_model(), PROMPT, 8)
    assert tokens(folder, runner=runner, peft_model=folder) == expected


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("options", [{}, {"modules_to_save": ["embed_tokens"]}, {"trainable_token_indices": [320]}])
def test_added_tokens_and_the_tokenizer_saved_with_them_apply(tmp_path, options, tied):
    tokenizer, model = (
        tiny_tokenizer(chat_template="<|go|>{{ messages[0].content }}"),
        tiny_model(tie_word_embeddings=tied),
    )
    tokenizer.add_special_tokens({"eos_token": "<|go|>"})
    model.resize_token_embeddings(VOCAB_SIZE + 8, mean_resizing=False)
    adapted = train(model, tmp_path / "lora", *lora(**options), save_embedding_layers=True)
    tokenizer.save_pretrained(tmp_path / "lora")
    base = tiny_checkpoint(tmp_path / "base", tie_word_embeddings=tied)
    for runner in ("native", "torch"):
        engine = gaudi_spec.load(base, base, peft_model=tmp_path / "lora", runner=runner, device="cpu")
        answer = engine.generate("fox", chat=True, max_new_tokens=8, ignore_eos=True)
        assert answer.prompt_ids[0] == VOCAB_SIZE
        assert answer.token_ids == greedy_reference(adapted, answer.prompt_ids, 8)
        assert VOCAB_SIZE in engine.prompts.eos_token_ids


def test_a_template_and_end_tokens_saved_with_the_adapter_apply(tiny_target, adapter):
    folder, expected = adapter
    (folder / "chat_template.jinja").write_text("fox{{ messages[0].content }}")
    transformers.GenerationConfig(eos_token_id=expected[2]).save_pretrained(folder)
    engine = gaudi_spec.load(tiny_target, peft_model=folder, device="cpu")
    assert engine.tokenizer.decode(engine.generate("!", chat=True, max_new_tokens=1).prompt_ids) == "fox!"
    assert engine.generate(PROMPT).token_ids == expected[: expected.index(expected[2]) + 1]


def test_an_adapter_is_found_in_the_home_folder_and_as_a_pickle(tiny_target, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    adapted = train(tiny_model(), tmp_path / "lora", safe_serialization=False)
    assert tokens(tiny_target, peft_model="~/lora", runner="torch") == greedy_reference(adapted, PROMPT, 8)


def test_an_adapters_name_stands_for_its_model_with_it(tiny_target, adapter):
    folder, expected = adapter
    file = Path(folder, "adapter_config.json")
    with pytest.raises(InputError, match="does not name its model"):
        tokens(folder)
    file.write_text(json.dumps(json.loads(file.read_text()) | {"base_model_name_or_path": str(tiny_target)}))
    assert tokens(folder) == expected


def test_an_adapter_gets_the_revision_of_the_model_that_it_names(tiny_target, adapter, monkeypatch):
    folder, expected = adapter
    file, named = folder / "adapter_config.json", {"base_model_name_or_path": "owner/tiny", "revision": "v1"}
    file.write_text(json.dumps(json.loads(file.read_text()) | named))
    snapshots = {("owner/tiny", "v1"): Path(tiny_target)}
    monkeypatch.setattr("gaudi_spec.models.hub.fetch_description", lambda name, revision, _: snapshots[name, revision])
    assert tokens(folder) == expected


def test_a_spoiled_adapter_config_is_refused_or_gives_pefts_tokens(tiny_target, adapter):
    dice, file, refused = random.Random(0), adapter[0] / "adapter_config.json", 0
    config = json.loads(file.read_text())
    for _ in range(40):
        file.write_text(json.dumps(spoiled(config, dice)))
        try:
            got = tokens(tiny_target, peft_model=adapter[0], runner="native", threads=1)
        except InputError:
            refused += 1
        else:
            assert got == greedy_reference(peft.PeftModel.from_pretrained(tiny_model(), adapter[0]), PROMPT, 8)
    assert 0 < refused < 40


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "adapter_config.json").unlink(), "has no adapter_config"),
        (lambda folder: (folder / "adapter_config.json").write_text("{"), "Cannot read the adapter_config"),
        (lambda folder: (folder / "adapter_model.safetensors").unlink(), "has no adapter_model"),
        (lambda folder: (folder / "adapter_model.safetensors").write_bytes(b"\x10" * 99), "truncated or damaged"),
    ],
)
def test_a_damaged_adapter_is_refused(tiny_target, adapter, damage, message):
    damage(adapter[0])
    with pytest.raises(InputError, match=message):
        tokens(tiny_target, peft_model=adapter[0])
