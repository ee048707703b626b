import re
import shlex
from dataclasses import fields
from pathlib import Path

import pytest

from gaudi_spec.cli import generate, main, upstream
from gaudi_spec.cli.parser import Parser
from gaudi_spec.gaudi_options import GaudiOptions

UPSTREAM_FLAGS = """
device model_name_or_path model_revision token trust_remote_code trust_remote_code_tokenizer assistant_model peft_model
bf16 attn_implementation prompt use_chat_template book_source input_embeds max_input_tokens max_new_tokens batch_size
dataset_name mlcommons_dataset column_name dataset_max_samples run_partial_dataset do_sample temperature top_p top_k
penalty_alpha num_beams num_return_sequences bad_words force_words ignore_eos no-ignore_eos seed use_kv_cache
reuse_cache trim_logits bucket_size bucket_internal simulate_dyn_prompt reduce_recompile use_hpu_graphs limit_hpu_graphs
clear_hpu_graphs_cache show_graphs_count torch_compile regional_compile force_static_compile cache_size_limit
dynamo_specialize_float dynamo_allow_unspec_int_on_nn_module attn_softmax_bf16 sdp_on_bf16 use_flash_attention
flash_attention_recompute flash_attention_causal_mask flash_attention_fast_softmax use_flex_attention attn_batch_split
decode_attn_batch_split parallel_strategy local_rank verbose_workers warmup n_iterations output_dir
profiling_warmup_steps profiling_steps profiling_record_shapes profile_whole_sequences
load_quantized_model_with_autogptq load_quantized_model_with_autoawq load_quantized_model_with_inc quantize_with_bnb
local_quantized_inc_model_path save_quantized_model_with_inc saved_model_path const_serialization_path csp disk_offload
pt2e_save pt2e_path pt2e_quant_dtype help
"""
UPSTREAM = {f"--{name}" for name in UPSTREAM_FLAGS.split()}
GRAPHS = "--bf16 --use_kv_cache --use_hpu_graphs --limit_hpu_graphs --trim_logits"
FLASH = "--use_flash_attention --flash_attention_recompute --flash_attention_causal_mask --attn_softmax_bf16"
BUCKETS = "--bucket_size=64 --bucket_internal --reuse_cache --max_input_tokens 512 --batch_size 16"


@pytest.fixture(scope="module")
def parser():
    parser = Parser()
    generate.add_arguments(parser)
    return parser


@pytest.fixture
def job(parser):
    def read(line, device="hpu"):
        args = parser.parse_args(["--model_name_or_path", "m", *shlex.split(line)])
        upstream.check_refused(args)
        return generate.read_job(args, device)

    return read


def long_flags(parser):
    return {flag for flag in parser._option_string_actions if flag.startswith("--")}


def test_the_flags_are_upstreams_and_our_own(parser):
    assert long_flags(parser) | {"--log_level", "--version"} == UPSTREAM | upstream.OWN_FLAGS


def test_every_flag_is_in_the_manual(parser):
    manual = (Path(__file__).parents[2] / "docs" / "command-line.md").read_text(encoding="utf-8")
    assert long_flags(parser) - set(re.findall(r"--[\w-]+", manual)) == set()


def test_every_gaudi_option_has_its_flag(parser):
    assert {f"--{item.name}" for item in fields(GaudiOptions)} - long_flags(parser) == {"--quant_config"}


def test_every_abbreviation_that_upstream_takes_means_the_same(parser):
    for flag in UPSTREAM:
        for prefix in (flag[:end] for end in range(3, len(flag))):
            if [other for other in UPSTREAM if other.startswith(prefix)] == [flag] and prefix not in long_flags(parser):
                assert [match[1] for match in parser._get_option_tuples(prefix)] == [flag]


@pytest.mark.parametrize(
    ("line", "quant_config", "expected"),
    [
        ("--use_hpu_graphs --use_kv_cache --do_sample --sdp_on_bf16 --prompt a b", "", {"sdp_on_bf16": True}),
        ("--assistant_model a --temperature 0 --num_return_sequences 1", "", {"assistant_model": "a"}),
        (f"{GRAPHS} {FLASH} {BUCKETS} --book_source", "", {"bucket_size": 64, "flash_attention_causal_mask": True}),
        (f"{GRAPHS} {BUCKETS} --use_flash_attention --num_beams 4", "", {"num_beams": 4}),
        (f"{GRAPHS} --dataset_name d --column_name c --peft_model p", "", {"peft_model": "p"}),
        (f"{GRAPHS} --trust_remote_code_tokenizer --parallel_strategy none", "", {"trust_remote_code": False}),
        (f"{FLASH} {BUCKETS} --torch_compile --regional_compile", "", {"torch_compile": True}),
        (f"{GRAPHS} {FLASH} {BUCKETS} --disk_offload", "fp8.json", {"disk_offload": True, "quant_config": "fp8.json"}),
        (f"{GRAPHS} --save_quantized_model_with_inc --saved_model_path s", "fp8.json", {"saved_model_path": "s"}),
        (f"{GRAPHS} --load_quantized_model_with_autogptq", "", {"load_quantized_model_with_autogptq": True}),
        (f"{GRAPHS} --load_quantized_model_with_autoawq --csp c", "", {"const_serialization_path": "c"}),
        ("--use_flash_attention True --flash_attention_fast_softmax no", "", {"flash_attention_fast_softmax": False}),
        ("-d hpu --local_rank=3 --assistant a --limit_hpu_graph", "", {"limit_hpu_graphs": True, "device": "hpu"}),
    ],
)
def test_upstreams_combinations_reach_the_options(job, monkeypatch, line, quant_config, expected):
    monkeypatch.setenv("QUANT_CONFIG", quant_config)
    assert expected.items() <= job(line).record().items()


def test_defaults(job):
    expected = {"max_new_tokens": 100, "ignore_eos": True, "seed": 27, "do_sample": False, "top_k": 0, "batch_size": 1}
    assert (expected | {"warmup": 3, "n_iterations": 5}).items() <= job("").record().items()
    assert (expected | {"warmup": 0, "n_iterations": 1}).items() <= job("", "cpu").record().items()


@pytest.mark.parametrize(
    ("line", "alternative"),
    [
        ("--pt2e_save", "QUANT_CONFIG"),
        ("--pt2e_path p", "QUANT_CONFIG"),
        ("--pt2e_quant_dtype int8", "QUANT_CONFIG"),
        ("--dataset_name mlcommons --mlcommons_dataset d.pkl", "--prompt_file"),
        ("--dataset_name openorca", "--prompt_file"),
        ("--parallel_strategy=tp", "deepspeed"),
        ("--parallel_strategy ep", "deepspeed"),
    ],
)
def test_refusal_names_an_alternative(capsys, line, alternative):
    assert main(["generate", "--model_name_or_path", "m", *line.split()]) == 2
    assert re.fullmatch(f"Error: .* is not supported: .*{alternative}.*\n", capsys.readouterr().err)


def test_help_shows_everyday_flags_first(capsys):
    assert main(["generate", "--help"]) == 0
    text = capsys.readouterr().out
    assert text.index("--quantize") < text.index("--compare") < text.index("--bucket_size") < text.index("--pt2e_save")


def test_misspelt_flag_gets_a_suggestion_and_its_value_is_not_shown(capsys):
    assert main(["generate", "--model", "m", "--tokn", "hf_secret"]) == 2
    message = capsys.readouterr().err
    assert "closest is --token" in message and "hf_secret" not in message


def test_version_and_a_launchers_rank_before_the_command(capsys):
    assert main(["--version"]) == main(["--local_rank=0", "generate", "--version"]) == 0
    assert re.fullmatch(r"(gaudi-spec \d+\.\d+\S*\n){2}", capsys.readouterr().out)
