"""What is refused before any weights load. None of it needs DeepSpeed."""

import json
from pathlib import Path

import pytest
import transformers

import gaudi_spec
from gaudi_spec.errors import InputError
from gaudi_spec.host import launch
from gaudi_spec.options import LoadOptions
from gaudi_spec.parallel.config import Sharding, check_shardable, read_sharding
from tests.support.tiny import tiny_checkpoint

CONFIGS = Path(__file__).parents[2] / "ds_configs"
FILES = sorted(CONFIGS.glob("*.json"))


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_shipped_configs_say_what_their_names_say(file):
    _, ranks, precision = file.stem.split("_")
    expected = Sharding(precision != "fp32", precision == "fp8", {"tp_size": int(ranks)})
    assert read_sharding(LoadOptions(deepspeed_config=str(file)), int(ranks)) == expected


@pytest.mark.gaudi_env
def test_deepspeed_accepts_the_shipped_files():
    from deepspeed.inference.config import DeepSpeedInferenceConfig
    from deepspeed.launcher.runner import fetch_hostfile

    sizes = [DeepSpeedInferenceConfig(**json.loads(file.read_text())).tensor_parallel.tp_size for file in FILES]
    assert sizes == [2, 2, 4, 8, 8]
    assert list(fetch_hostfile(str(CONFIGS / "hostfile.example")).values()) == [8, 8]
    with pytest.raises(ValueError, match="tensor_paralel"):
        DeepSpeedInferenceConfig(tensor_paralel={})


def test_without_a_file_the_settings_follow_from_the_launch():
    assert read_sharding(LoadOptions(bf16=True), 4) == Sharding(True, False, {"tp_size": 4})


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_and_deepspeeds_aliases(tmp_path, encoding):
    (file := tmp_path / "ds.json").write_text('{\r\n"tp": {"tp_size": 2}, "dtype": "torch.BFloat16"}', encoding)
    assert read_sharding(LoadOptions(deepspeed_config=str(file)), 2) == Sharding(True, False, {"tp_size": 2})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"tensor_parallel": {"tp_size": 8}}', "over 8 ranks, but 2 are running"),
        ('{"mp_size": 4}', "over 4 ranks"),
        ('{"tensor_parallel": {"tp_size": "2"}}', "positive whole number"),
        ('{"tensor_parallel": 2}', "must be like"),
        ('{"tensor_parallel": {"enabled": false}}', "turns tensor_parallel off"),
        ('{"dtype": "fp16"}', "Use bf16 or fp32"),
        ('{"dtype": "fp32"}', "against --bf16"),
        ('{"kernel_inject": true}', "cannot take back a draft"),
        ('{"enable_cuda_graph": true}', "--use_hpu_graphs"),
        ('{"zero_optimization": {}, "train_batch_size": 1}', "train_batch_size, zero_optimization, which would"),
        ("[]", "not a JSON object"),
        ("{", "Cannot read"),
        (None, "No such file"),
    ],
)
def test_bad_configs_are_named(tmp_path, text, message):
    file = tmp_path / "ds.json"
    if text is not None:
        file.write_text(text)
    with pytest.raises(InputError, match=message):
        read_sharding(LoadOptions(deepspeed_config=str(file), bf16=True), 2)


@pytest.fixture(scope="module")
def weightless(tmp_path_factory):
    """A model with two key-value heads. Asking for its weights would be an error of its own."""
    folder = Path(tiny_checkpoint(tmp_path_factory.mktemp("weightless")))
    (folder / "model.safetensors").unlink()
    return folder


@pytest.mark.parametrize(
    ("ranks", "arguments", "message"),
    [
        (4, {}, "cannot be split over 4 ranks.* at most 2"),
        (2, {"runner": "native"}, "native runner cannot be sharded"),
        (2, {"runner": "stock"}, "stock runner cannot be sharded"),
        (2, {"quantize": "int8"}, "only unquantized"),
        (2, {"assistant": "self"}, "whole copy"),
        (2, {"deepspeed_config": str(CONFIGS / "gaudi_8_bf16.json")}, "but 2 are running"),
        (1, {"deepspeed_config": str(CONFIGS / "cpu_2_fp32.json")}, "but 1 is running"),
    ],
)
def test_launch_is_refused_before_weights_load(monkeypatch, weightless, ranks, arguments, message):
    monkeypatch.setenv("WORLD_SIZE", str(ranks))
    monkeypatch.setenv("LOCAL_RANK", "0")
    with pytest.raises(InputError, match=message):
        gaudi_spec.load(weightless, device="cpu", **arguments)


@pytest.mark.parametrize(
    ("family", "message"), [("gpt2", "cannot shard gpt2"), ("falcon", "it has 1"), ("gpt_neox", "divides 64")]
)
def test_families_that_cannot_be_split(family, message):
    with pytest.raises(InputError, match=message):
        check_shardable(transformers.AutoConfig.for_model(family), LoadOptions(), 3)


@pytest.mark.parametrize("family", ["qwen3_next", "lfm2", "lfm3", "gpt_oss", "llama4", "olmo3", "granitemoehybrid"])
def test_layers_that_deepspeed_splits_wrongly_are_named(family):
    with pytest.raises(InputError, match=rf"cannot shard {family}\w* models, because of their .* start one process"):
        check_shardable(transformers.AutoConfig.for_model(family), LoadOptions(), 2)


def test_a_clusters_world_size_alone_is_not_a_launch(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "8")
    monkeypatch.setenv("RANK", "3")
    assert (launch.world_size(), launch.rank(), launch.is_leader()) == (1, 0, True)
