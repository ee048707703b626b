import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import gaudi_spec
from gaudi_spec import GaudiSpecError
from gaudi_spec.loading import prepare as loading
from gaudi_spec.options import LoadOptions
from tests.support.tiny import greedy_reference, tiny_checkpoint, tiny_model, tiny_tokenizer

pytestmark = pytest.mark.both_envs
PROMPT = [5, 6, 7]


def sharded(folder):
    tiny_model().save_pretrained(folder, max_shard_size="100KB")
    tiny_tokenizer().save_pretrained(folder)
    assert len(list(folder.glob("*.safetensors"))) > 2


def pickled(folder):
    tiny_checkpoint(folder)
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


@pytest.mark.parametrize("runner", ["native", "torch"])
@pytest.mark.parametrize("save", [sharded, pickled])
def test_every_layout_gives_the_same_tokens(tmp_path, save, runner):
    save(tmp_path)
    answer = gaudi_spec.load(tmp_path, runner=runner).generate(PROMPT, max_new_tokens=8, ignore_eos=True)
    assert answer.token_ids == greedy_reference(tiny_model(), PROMPT, 8)


def test_a_cached_model_loads_offline(tmp_path, monkeypatch):
    commit, repository = "a" * 40, tmp_path / "models--owner--tiny"
    tiny_checkpoint(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.HfApi.repo_info", offline)
    answer = gaudi_spec.load("owner/tiny").generate(PROMPT, max_new_tokens=4, ignore_eos=True)
    assert answer.token_ids == greedy_reference(tiny_model(), PROMPT, 4)
    with pytest.raises(GaudiSpecError, match="HF_HUB_OFFLINE is set"):
        gaudi_spec.load("owner/other")


def offline(*_, **__):
    """The older Hub client reads the setting only when it opens its first connection."""
    from huggingface_hub.errors import OfflineModeIsEnabled

    raise OfflineModeIsEnabled


def test_an_adapter_is_merged_on_the_native_runner(tiny_target, tmp_path):
    import peft

    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, lora_alpha=16, target_modules=["v_proj", "up_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(tiny_model(), config)
    adapted.save_pretrained(tmp_path)
    engine = gaudi_spec.load(tiny_target, peft_model=str(tmp_path))
    tokens = engine.generate(PROMPT, max_new_tokens=8, ignore_eos=True).token_ids
    assert engine.target.name == "native"
    assert tokens == greedy_reference(adapted, PROMPT, 8) != greedy_reference(tiny_model(), PROMPT, 8)


def test_a_wrong_adapter_or_home_folder_is_refused(tiny_target):
    with pytest.raises(GaudiSpecError, match="has no adapter_config"):
        gaudi_spec.load(tiny_target, peft_model=tiny_target)
    with pytest.raises(GaudiSpecError, match="neither a folder nor a Hub name"):
        gaudi_spec.load("~nobody9/model")


def index(folder, shard):
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": shard, "b": "z"}}))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "config.json").unlink(), "has no config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "Cannot read the config.json"),
        (lambda folder: transformers.T5Config().save_pretrained(folder), "not a causal language model"),
        (lambda folder: [file.unlink() for file in folder.glob("*token*")], "tokenizer"),
        (lambda folder: (folder / "generation_config.json").write_text("["), "generation_config.json"),
        (lambda folder: (folder / "model.safetensors").unlink(), "has no weights"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"\x10" * 99), "truncated or damaged"),
        (lambda folder: index(folder, "absent.safetensors"), "lacks absent.safetensors"),
        (lambda folder: index(folder, "../elsewhere.safetensors"), "not a list of this folder's shards"),
    ],
)
def test_a_damaged_folder_is_refused_in_one_line(tmp_path, damage, message):
    damage(Path(tiny_checkpoint(tmp_path)))
    with pytest.raises(GaudiSpecError, match=message) as refusal:
        gaudi_spec.load(tmp_path)
    assert "\n" not in str(refusal.value)


def test_an_assistant_with_the_targets_tokenizer_file_does_not_load_it(tiny_target, tiny_assistant, tmp_path):
    other = Path(shutil.copytree(tiny_assistant, tmp_path / "other"))
    (other / "tokenizer.json").write_text((other / "tokenizer.json").read_text() + "\n")
    for folder, shared in ((tiny_assistant, True), (other, False)):
        helper = loading.prepare(str(tiny_target), str(folder), LoadOptions()).assistant
        assert (helper.tokenizer is None) == shared
