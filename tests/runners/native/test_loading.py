import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from gaudi_spec.errors import GaudiSpecError, UnsupportedError
from gaudi_spec.host import memory
from gaudi_spec.models.checkpoint import fetch_weights, open_checkpoint
from gaudi_spec.options import LoadOptions
from gaudi_spec.runners.base import Window
from gaudi_spec.runners.native.backend import NativeBackend
from tests.runners.native.rig import MODELS, build, load, read, reference, relative_error, start, text
from tests.support.tiny import GPT2, SMOL_135M

IDS = text(30)


@pytest.mark.both_envs
@pytest.mark.parametrize("name", MODELS)
def test_saved_shards_load_as_the_model_does(name, tmp_path):
    model = build(name)
    model.save_pretrained(tmp_path, max_shard_size="60KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert torch.equal(read(load(tmp_path), IDS), read(start(model), IDS))


@pytest.mark.parametrize(("name", "prefix"), [("gpt2", "transformer."), ("opt-350m", "model."), ("pythia", "")])
def test_pickle_with_the_names_of_old_checkpoints_loads(name, prefix, tmp_path):
    model = build(name)
    model.config.save_pretrained(tmp_path)
    head = "embed_out" if name == "pythia" else "lm_head"
    tensors = {key.removeprefix(prefix).replace("lm_head", head): value for key, value in model.state_dict().items()}
    torch.save(tensors, tmp_path / "pytorch_model.bin")
    assert torch.equal(read(load(tmp_path), IDS), read(start(model), IDS))


@pytest.mark.parametrize(("dtype", "word"), [(torch.bfloat16, "bf16"), (torch.float16, "f16")])
def test_half_weights_stay_half_and_are_computed_in_fp32(dtype, word):
    model = build("smollm2").to(dtype)
    runner = start(model)
    model = build("smollm2")
    for parameter in model.parameters():
        parameter.copy_(parameter.to(dtype))
    assert runner.description.startswith(word)
    assert runner.weight_bytes < 0.7 * start(model).weight_bytes
    assert relative_error(read(runner, IDS), reference(model, IDS)) < 1e-5


def test_projections_of_mixed_types_are_joined():
    model = build("llama-3")
    model.model.layers[0].self_attn.k_proj.bfloat16()
    model.model.layers[0].self_attn.v_proj.half()
    assert relative_error(read(start(model), IDS), reference(model.float(), IDS)) < 1e-5


def test_tied_embedding_is_stored_once_unless_the_head_differs():
    model = build("smollm2", vocab_size=4000)
    tied = start(model).weight_bytes
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.flip(0), requires_grad=False)
    runner = start(model)
    assert runner.weight_bytes > 1.5 * tied
    assert relative_error(read(runner, IDS), reference(model, IDS)) < 1e-5


@pytest.mark.both_envs
@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("falcon", {}, "no falcon models"),
        ("mixtral", {"num_local_experts": 2, "num_experts_per_tok": 3}, "chosen_experts is 3, and the limit is 2"),
        ("mixtral", {"quantization_config": {"quant_method": "mxfp4"}}, "already quantized"),
        ("lfm2", {"conv_L_cache": 0}, "taps is 0"),
        ("llama", {"hidden_act": "mish"}, "mish activation"),
        ("llama", {"quantization_config": {"quant_method": "hqq"}}, "already quantized with hqq"),
        ("llama", {"rope_scaling": {"rope_type": "spiral"}}, "'spiral' RoPE"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial RoPE"),
        ("llama", {"num_key_value_heads": 5}, "cannot share 5 key heads"),
        ("llama", {"num_key_value_heads": 0}, "kv_heads is 0"),
        ("llama", {"head_dim": 1024}, "limit is 512"),
        ("llama", {"intermediate_size": 2**20}, "limit is 131072"),
        ("llama", {"num_hidden_layers": 0}, "layers is 0"),
        ("llama", {"num_hidden_layers": 10**9}, "more than 1024 layers"),
        ("mistral", {"sliding_window": -4}, "window is -4"),
        ("qwen3", {"num_hidden_layers": 1, "layer_types": ["chunked_attention"]}, "chunked_attention"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "bidirectional"),
        ("gemma3_text", {"attn_logit_softcapping": 5.0}, "attn_logit_softcapping"),
        ("gpt2", {"add_cross_attention": True}, "cross-attention"),
        ("opt", {"layer_norm_elementwise_affine": False}, "without gains"),
    ],
)
def test_feature_that_is_not_implemented_is_refused_with_the_reason(family, changes, reason):
    with pytest.raises(UnsupportedError, match=reason):
        NativeBackend().check(transformers.AutoConfig.for_model(family, **changes), LoadOptions(), "none")


@pytest.mark.parametrize(
    ("change", "reason"),
    [(lambda _: None, "no tensor"), (lambda t: t[:-1], "config implies"), (lambda t: t.to(torch.int8), "torch.int8")],
)
def test_tensor_that_does_not_fit_the_config_is_named(change, reason, tmp_path):
    build("llama-3").save_pretrained(tmp_path)
    tensors = {key: value.clone() for key, value in load_file(tmp_path / "model.safetensors").items()}
    changed = change(tensors.pop("model.layers.1.mlp.up_proj.weight"))
    tensors |= {} if changed is None else {"model.layers.1.mlp.up_proj.weight": changed}
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(UnsupportedError, match=reason) as refusal:
        load(tmp_path)
    assert "layers.1.mlp.up_proj.weight" in str(refusal.value)


def test_config_that_claims_more_than_its_weights_is_refused(tmp_path):
    build("gpt2").save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"n_positions": 4096}))
    with pytest.raises(UnsupportedError, match="wpe"):
        load(tmp_path)


def test_too_little_memory_is_reported_before_it_is_taken(monkeypatch):
    model = build("smollm2")
    runner = start(model)
    with pytest.raises(GaudiSpecError, match="Too little memory for a cache"):
        runner.reserve(10**6, 10**6)
    monkeypatch.setattr(memory, "available_memory", lambda: 1000)
    with pytest.raises(GaudiSpecError, match="Too little memory for the weights"):
        start(model)


@pytest.mark.real_model
@pytest.mark.parametrize(("name", "divergence"), [(SMOL_135M, 0.02), (GPT2, 0.1)])
def test_published_model_gives_transformers_greedy_tokens_and_survives_int8(name, divergence):
    runner = load(name)
    ids = transformers.AutoTokenizer.from_pretrained(name).encode("Alan Turing theorized that computers would")
    at = 0
    for _ in range(16):
        logits, at = runner.step([Window(0, at, ids[at:], 1)]), len(ids)
        ids.append(int(logits.argmax()))
    model = transformers.AutoModelForCausalLM.from_pretrained(name).float().requires_grad_(False)
    expected = reference(model, ids).log_softmax(-1)
    assert ids[-16:] == expected[-17:-1].argmax(-1).tolist()

    rounded = read(start(model, "int8"), ids).log_softmax(-1)
    assert (expected.exp() * (expected - rounded)).sum(-1).mean() < divergence


@pytest.mark.real_model
@pytest.mark.parametrize(("name", "precision"), [(SMOL_135M, "int4"), (GPT2, "int8")])
def test_an_assistant_is_int4_by_default_unless_it_is_very_small(name, precision):
    checkpoint = fetch_weights(open_checkpoint(name, LoadOptions()), LoadOptions())
    assert NativeBackend().assistant_precision(checkpoint) == precision
