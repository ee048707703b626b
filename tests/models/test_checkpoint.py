import copy
import json
import random
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import gaudi_spec
from gaudi_spec import GaudiSpecError
from gaudi_spec.loading import prepare as loading
from gaudi_spec.options import LoadOptions
from tests.support.families import NEW_FAMILIES, new_checkpoint
from tests.support.fuzz import spoiled
from tests.support.tiny import greedy_reference, tiny_checkpoint, tiny_model, tiny_tokenizer

pytestmark = pytest.mark.both_envs
PROMPT = [5, 6, 7]


def sharded(model, folder):
    model.save_pretrained(folder, max_shard_size="60KB")
    assert len(list(folder.glob("*.safetensors"))) > 2


def pickled(model, folder):
    torch.save(model.state_dict(), folder / "pytorch_model.bin")


def pickled_shards(model, folder):
    tensors = model.state_dict()
    shards = {name: f"part{number % 2}.bin" for number, name in enumerate(tensors)}
    for shard in set(shards.values()):
        torch.save({name: tensors[name] for name in tensors if shards[name] == shard}, folder / shard)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))


def tie_stored_as_the_head(model, folder):
    embedding = next(name for name, weight in model.named_parameters() if weight is model.lm_head.weight)
    tensors = {name: tensor.contiguous() for name, tensor in model.state_dict().items() if name != embedding}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def without_the_head(model, folder):
    model.base_model.save_pretrained(folder)


def named_in_the_config(model, folder):
    model.save_pretrained(folder)
    (folder / "model.safetensors").rename(folder / "other.safetensors")
    config = json.loads((folder / "config.json").read_text()) | {"transformers_weights": "other.safetensors"}
    (folder / "config.json").write_text(json.dumps(config))


def in_double_precision(model, folder):
    copy.deepcopy(model).double().save_pretrained(folder)


LAYOUTS = [sharded, pickled, pickled_shards, tie_stored_as_the_head, without_the_head, named_in_the_config]


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("save", [*LAYOUTS, in_double_precision])
def test_every_way_of_saving_gives_the_same_tokens_on_every_runner(tmp_path, save, family):
    model = tiny_model(family, tie_word_embeddings=True)
    model.config.save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    save(model, tmp_path)
    for runner in ("native", "torch", "stock"):
        answer = gaudi_spec.load(tmp_path, runner=runner).generate(PROMPT, max_new_tokens=8, ignore_eos=True)
        assert answer.token_ids == greedy_reference(model, PROMPT, 8), runner


@pytest.mark.parametrize("runner", ["native", "torch", "stock"])
@pytest.mark.parametrize("kind", ["yarn", "linear"])
def test_rope_scaling_lengthens_the_context(tmp_path, runner, kind):
    config = {"max_position_embeddings": 64, "rope_scaling": {"rope_type": kind, "factor": 4.0}}
    engine = gaudi_spec.load(tiny_checkpoint(tmp_path, "qwen2", **config), runner=runner)
    prompt = list(range(1, 151))
    answer = engine.generate(prompt, max_new_tokens=4, ignore_eos=True)
    assert answer.token_ids == greedy_reference(tiny_model("qwen2", **config), prompt, 4)
    assert engine.prompts.max_context == 256


def test_an_end_token_of_minus_one_is_none(tmp_path):
    Path(tiny_checkpoint(tmp_path), "generation_config.json").write_text('{"eos_token_id": -1}')
    answer = gaudi_spec.load(tmp_path).generate(PROMPT, max_new_tokens=4)
    assert answer.token_ids == greedy_reference(tiny_model(), PROMPT, 4)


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


def test_a_home_folder_that_is_nobodys_is_refused():
    with pytest.raises(GaudiSpecError, match="neither a folder nor a Hub name"):
        gaudi_spec.load("~nobody9/model")


def test_more_threads_than_cores_are_pointed_out(tiny_target, monkeypatch, caplog):
    monkeypatch.setattr("gaudi_spec.loading.choose.physical_cores", lambda: 2)
    for threads, warned in ((2, False), (64, True)):
        loading.prepare(str(tiny_target), None, LoadOptions(threads=threads))
        assert ("threads were asked for, but this process has 2 cores" in caplog.text) == warned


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


@pytest.mark.skipif(transformers.__version__ < "5", reason="it validates no config")
@pytest.mark.parametrize("family", NEW_FAMILIES)
def test_a_spoiled_config_decodes_or_is_refused_in_one_line(tmp_path, family):
    file, dice = Path(new_checkpoint(tmp_path, family), "config.json"), random.Random(family)
    config, answers, refusals = json.loads(file.read_text()), [], []
    unbuilt, unrun = {"hidden_act": "x", "hidden_activation": "x"}, {"num_experts_per_tok": 9, "top_k_experts": 9}
    for changed in (config, config | unbuilt, config | unrun, *(spoiled(config, dice) for _ in range(6))):
        file.write_text(json.dumps(changed))
        try:
            answers.append(gaudi_spec.load(tmp_path, threads=1).generate(PROMPT, max_new_tokens=1))
        except GaudiSpecError as error:
            refusals.append(str(error))
    assert answers and refusals and "\n" not in "".join(refusals)


def test_an_assistant_with_the_targets_tokenizer_file_does_not_load_it(tiny_target, tiny_assistant, tmp_path):
    other = Path(shutil.copytree(tiny_assistant, tmp_path / "other"))
    (other / "tokenizer.json").write_text((other / "tokenizer.json").read_text() + "\n")
    for folder, shared in ((tiny_assistant, True), (other, False)):
        helper = loading.prepare(str(tiny_target), str(folder), LoadOptions()).assistant
        assert (helper.tokenizer is None) == shared


@pytest.mark.parametrize("runner", ["native", "torch"])
def test_shards_in_a_subfolder_and_an_empty_generation_config_are_read(tmp_path, runner):
    tiny_checkpoint(tmp_path)
    (tmp_path / "weights").mkdir()
    shard = (tmp_path / "model.safetensors").rename(tmp_path / "weights/part-1.safetensors")
    index = {"metadata": {}, "weight_map": dict.fromkeys(load_file(shard), "weights/part-1.safetensors")}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    (tmp_path / "generation_config.json").write_text("")
    engine = gaudi_spec.load(tmp_path, runner=runner, device="cpu")
    answer = engine.generate([5, 6], max_new_tokens=4, ignore_eos=True)
    assert (answer.token_ids, engine.prompts.eos_token_ids) == (greedy_reference(tiny_model(), [5, 6], 4), (0,))
