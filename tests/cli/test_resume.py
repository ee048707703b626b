"""--resume goes on exactly when the answers would be the same."""

import json
import resource
import shutil
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from gaudi_spec.jobs.job import Job
from gaudi_spec.runners.native.abi import Kind
from gaudi_spec.runners.native.build import load_library
from gaudi_spec.runners.native.runner import NativeRunner
from tests.support.tiny import CHAT_TEMPLATE

# The first release wrote this folder with these flags, and was killed by SIGKILL with four of eight prompts done.
KILLED = Path(__file__).with_name("killed_run")
KILLED_FLAGS = ["--model_name_or_path", "target", "--assistant_model", "assistant", "--do_sample", "--batch_size", 2]


@pytest.fixture
def here(tmp_path, tiny_target, tiny_assistant, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny_target, "target")
    shutil.copytree(tiny_assistant, "assistant")
    shutil.copy(KILLED / "prompts.jsonl", tmp_path)
    return ["--prompt_file", "prompts.jsonl", "--model_name_or_path", "target"]


@pytest.fixture
def resume(generate, here, tmp_path):
    """Begins a run with `first`, takes its last lines away, and resumes it with `then`."""

    def run(first=(), then=(), between=lambda: None):
        whole = generate(*here, *first)
        texts, journal = whole.results["token_ids"], whole.folder / "generations.jsonl"
        journal.write_bytes(kept := b"".join(journal.read_bytes().splitlines(keepends=True)[:3]))
        between()
        resumed = generate(*here, *first, *then, "--resume", folder=whole.folder)
        assert resumed.results["token_ids"] == texts if resumed.code == 0 else journal.read_bytes() == kept
        return resumed

    return run


def test_a_run_that_the_first_release_began_is_finished(generate, here, tmp_path):
    folder = shutil.copytree(KILLED, tmp_path / "killed")
    resumed = generate(*here, *KILLED_FLAGS, "--resume", folder=folder)
    assert list(map(len, resumed.results["token_ids"])) == [12, 0, 12, 12, 12, 12, 12, 12]
    assert "4 of 8 sequences are done" in resumed.err and "no record of the files in target" in resumed.err
    assert (folder / "generations.jsonl").read_bytes().startswith((KILLED / "generations.jsonl").read_bytes())
    assert len({tuple(line["statistics"]) for line in resumed.generations}) == 1


def test_a_setting_that_is_newer_than_the_run_counts_as_its_default(resume, monkeypatch):
    record = Job.record

    def add_setting():
        monkeypatch.setattr(Job, "record", lambda job: record(job) | {"novelty": job.batch_size})

    assert resume(between=add_setting).code == 0
    monkeypatch.setattr(Job, "record", record)
    assert "novelty was 1 and is now 2" in resume(then=["--batch_size", 2], between=add_setting).error


@pytest.mark.parametrize(
    ("first", "then"),
    [
        ([], ["--peft_model", "none"]),
        ([], ["--assistant_model", "assistant", "--seed", 1, "--temperature", 0.5, "--top_k", 3]),
        (["--do_sample", "--assistant_model", "assistant"], ["--num_assistant_tokens", 2, "--no-prompt_lookup"]),
    ],
)
def test_settings_that_cannot_change_an_answer_may_change(resume, first, then):
    assert resume(first, then).code == 0


@pytest.mark.parametrize(
    ("first", "then", "message"),
    [
        ([], ["--do_sample"], "do_sample was false"),
        (["--do_sample"], ["--seed", 1], "seed was 27 and is now 1"),
        (["--do_sample", "--acceptance", "rejection"], ["--assistant_model", "assistant"], "assistant_model was null"),
    ],
)
def test_settings_that_can_are_refused(resume, first, then, message):
    assert message in resume(first, then).error


def test_a_higher_limit_redoes_only_the_answers_that_were_cut(generate, here):
    flags = [*here, "--stop", "e", "--batch_size", 2]
    first = generate(*flags)
    ended = [line for line in first.generations if line["finish_reason"] != "length"]
    cut = 8 - len(ended)
    assert 0 < cut < 7 and f"of which cut: {cut}," in first.err.splitlines()[-1]
    resumed = generate(*flags, "--max_new_tokens", 60, "--resume", folder=first.folder)
    assert f"{cut} are decoded again" in resumed.err and len(resumed.generations) == 8
    assert all(line in resumed.generations for line in ended)  # their times too
    assert resumed.results["token_ids"] == generate(*flags, "--max_new_tokens", 60).results["token_ids"]


def test_a_run_keeps_its_instruction_set(resume, monkeypatch):
    if load_library().instructions == "portable":
        pytest.skip("this CPU has no other")
    monkeypatch.setenv("GAUDI_SPEC_ISA", "portable")
    kept = resume(between=lambda: monkeypatch.delenv("GAUDI_SPEC_ISA"))
    assert kept.results["settings"]["instruction_set"] == "portable" and ", portable," in kept.err
    assert "would now run on portable" in resume(between=lambda: monkeypatch.setenv("GAUDI_SPEC_ISA", "portable")).error


def test_a_run_keeps_its_order_of_attention(resume, tmp_path, monkeypatch):
    splits, bind = [], NativeRunner._bind

    def watched(self, plan, *rest):
        splits.append({op.numbers["split"] for op in plan if op.kind == Kind.ATTEND})
        return bind(self, plan, *rest)

    def began_with(split):
        file = max(tmp_path.glob("out*/generations.settings.json"))
        recipe = json.loads(file.read_text())
        assert recipe["settings"].pop("attention_split") == 256 and splits[-1] == {256}
        recipe["settings"] |= split
        file.write_text(json.dumps(recipe))

    monkeypatch.setattr(NativeRunner, "_bind", watched)
    assert resume(between=lambda: began_with({})).code == 0 and splits[-1] == {0}
    assert "summed attention in another order" in resume(between=lambda: began_with({"attention_split": 64})).error


def test_a_run_keeps_its_templates_date(resume, monkeypatch):
    class Then(datetime):
        now = classmethod(lambda _: datetime(2020, 2, 29))

    Path("target/chat_template.jinja").write_text("{{ strftime_now('%d %b %Y') }}" + CHAT_TEMPLATE)
    monkeypatch.setattr("gaudi_spec.jobs.execute.datetime", Then)
    resumed = resume(between=lambda: monkeypatch.setattr("gaudi_spec.jobs.execute.datetime", datetime))
    assert resumed.results["output"][-1][0].startswith("29 Feb 2020")


def test_a_template_file_that_was_edited_is_refused(resume):
    (template := Path("mine.jinja")).write_text(CHAT_TEMPLATE)
    resumed = resume(["--chat_template", template], between=lambda: template.write_text(CHAT_TEMPLATE + "{# new #}"))
    assert "has another mine.jinja" in resumed.error


def test_the_model_may_move_and_gain_notes(resume):
    def move():
        (shutil.copytree("target", Path("moved"), copy_function=shutil.copy) / "README.md").write_text("Notes")

    assert resume(then=["--model_name_or_path", "moved"], between=move).code == 0


def change_one_weight():
    weights = load_file("target/model.safetensors")
    weights["model.norm.weight"][7] += 1
    save_file({name: tensor.clone() for name, tensor in weights.items()}, "new", {"format": "pt"})
    Path("new").replace("target/model.safetensors")


def change_the_end_token():
    Path("target/generation_config.json").write_text(json.dumps({"eos_token_id": 5}))


@pytest.mark.parametrize(
    ("change", "file"),
    [
        (change_one_weight, "model.safetensors"),
        (change_the_end_token, "generation_config.json"),
        (lambda: Path("target/chat_template.jinja").write_text("{{ messages }}"), "chat_template.jinja"),
    ],
)
def test_a_model_whose_files_have_changed_is_refused(resume, change, file):
    assert f"target has another {file}" in resume(between=change).error


def test_int4_goes_on_unless_an_earlier_release_rounded_it(resume, tmp_path):
    def as_before_calibration():
        (file,) = tmp_path.glob("out2/generations.settings.json")
        recipe = json.loads(file.read_text())
        del recipe["settings"]["rounding"]
        file.write_text(json.dumps(recipe))

    assert resume(["--quantize", "int4"]).code == 0
    assert "differ: quantize was" in resume(["--quantize", "int4"], ["--quantize", "int8"]).error
    assert "rounded the weights differently" in resume(["--quantize", "int4"], between=as_before_calibration).error


def test_a_shard_of_any_name_counts(resume):
    weights = load_file("target/model.safetensors")
    torch.save(weights, "target/part.bin")
    Path("target/pytorch_model.bin.index.json").write_text(
        json.dumps({"weight_map": dict.fromkeys(weights, "part.bin")})
    )
    Path("target/model.safetensors").unlink()
    doubled = {name: 2 * tensor for name, tensor in weights.items()}
    assert "target has another part.bin" in resume(between=lambda: torch.save(doubled, "target/part.bin")).error


@pytest.mark.parametrize("flag", ["--peft_model", "--model_name_or_path"])
def test_an_adapter_that_was_trained_further_is_refused(resume, flag):
    peft = pytest.importorskip("peft")

    def train():
        config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
        peft.get_peft_model(AutoModelForCausalLM.from_pretrained("target"), config).save_pretrained("lora")

    train()
    assert "lora has another adapter_model.safetensors" in resume([flag, "lora"], between=train).error


@contextmanager
def files_of_at_most(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(
    ("size", "message"),
    [(100, "TMPDIR"), (1000, "generations.settings.json: File too large"), (3000, "generations.jsonl: File too large")],
)
def test_a_file_that_cannot_be_written_is_named_and_nothing_is_lost(generate, here, size, message):
    whole = generate(*here)
    with files_of_at_most(size):
        failed = generate(*here)
    assert message in failed.error and "Make room" in failed.error
    assert generate(*here, "--resume", folder=failed.folder).results["token_ids"] == whole.results["token_ids"]


def test_results_that_cannot_be_written_are_named(generate, here):
    first = generate(*here)
    with files_of_at_most((first.folder / "generations.settings.json").stat().st_size):
        assert "results.json: File too large" in generate(*here, "--resume", folder=first.folder).error
    assert first.results["errors"]  # the earlier file is whole
