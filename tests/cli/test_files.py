import json

import pytest

from gaudi_spec.jobs.journal import Journal

PROMPTS = [f"Prompt {number}: " + "the lazy dog " * (number * 7 % 5) for number in range(8)]
SAMPLING = ["--do_sample", "--num_return_sequences", 2, "--stop", "e"]  # the stop makes rows finish out of order


@pytest.fixture
def prompt_file(tmp_path):
    def write(prompts=PROMPTS):
        path = tmp_path / "prompts.jsonl"
        path.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
        return ["--prompt_file", path]

    return write


def answers(run):
    lines = [
        {key: value for key, value in line.items() if key not in ("statistics", "fields")} for line in run.generations
    ]
    texts = [run.results[key] for key in ("input", "output", "token_ids", "errors")]
    return lines, texts, run.out.partition("Stats:")[0]


def test_batched_file_gives_each_prompts_own_answer_in_input_order(generate, prompt_file, tiny_assistant):
    alone = generate(*SAMPLING, "--no-ignore_eos", "--prompt", *PROMPTS)
    run = generate(*SAMPLING, *prompt_file(), "--batch_size", 3, "--assistant_model", tiny_assistant, "--warmup", 1)
    for key in ("input", "output", "token_ids"):
        assert run.results[key] == alone.results[key]
    assert run.out.partition("Stats:")[0] == alone.out.partition("Stats:")[0]
    assert [line["token_ids"] for line in run.generations] == alone.results["token_ids"]
    as_finished = [json.loads(line) for line in (run.folder / "generations.jsonl").read_bytes().splitlines()]
    assert as_finished != run.generations and {line["format_version"] for line in as_finished} == {1}


def test_unusable_prompts_are_recorded_and_the_run_goes_on(generate, prompt_file):
    chat = [{"role": "user", "content": "Hi"}]
    run = generate(*prompt_file(["word " * 300, "fine", "", "\ud800", chat]), "--batch_size", 2)
    errors = {error["index"]: error["error"] for error in run.results["errors"]}
    assert errors.keys() == {0, 2, 3} and "context of 256" in errors[0] and "empty" in errors[2]
    assert [line["error"] for line in run.generations] == [errors.get(index) for index in range(5)]
    assert list(map(len, run.results["token_ids"])) == [0, 12, 0, 0, 12]
    assert run.results["input"][4] == [chat] and run.results["output"][4][0].startswith("<user>Hi\n<assistant>")
    assert "3 of 5 prompts" in run.err
    assert "No prompt can be decoded" in generate(*prompt_file([""])).error


def test_part_of_the_input(generate, prompt_file):
    assert len(generate(*prompt_file(), "--dataset_max_samples", 3).generations) == 3
    assert (
        len(generate(*prompt_file(), "--run_partial_dataset", "--n_iterations", 2, "--batch_size", 2).generations) == 4
    )


def test_dataset(generate, prompt_file, tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "test.csv").write_text("title,body\na,The quick\nb,brown fox\n")
    run = generate("--dataset_name", tmp_path / "data", "--column_name", "body", "--batch_size", 2)
    assert answers(run) == answers(generate(*prompt_file(["The quick", "brown fox"])))


@pytest.mark.parametrize("decoding", [SAMPLING, ["--num_beams", 2, "--num_return_sequences", 2]])
def test_resuming_after_ctrl_c_gives_the_whole_runs_results(generate, prompt_file, monkeypatch, decoding):
    flags = [*decoding, *prompt_file(["", *PROMPTS[:4]])]
    whole = generate(*flags, "--resume")
    append = Journal.append

    def interrupt_at_five(self, *line):
        append(self, *line)
        if len(self) == 5:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Journal, "append", interrupt_at_five)
        stopped = generate(*flags, "--batch_size", 2)
    assert (stopped.code, len(stopped.generations)) == (130, 5) and "--resume" in stopped.err
    assert not (stopped.folder / "results.json").exists()
    for done in (5, 10):
        resumed = generate(*flags, "--resume", "--batch_size", 3, folder=stopped.folder)
        assert answers(resumed) == answers(whole) and f"{done} of 10 sequences" in resumed.err


def test_resume_refuses_other_settings_or_prompts(generate, prompt_file):
    first = generate(*prompt_file(PROMPTS[:2]))
    before = first.generations
    assert "add --resume" in generate(*prompt_file(PROMPTS[:2]), folder=first.folder).error
    for prompts, flags, message in [
        (PROMPTS[:2], ["--max_new_tokens", 11], "max_new_tokens was 12 and is now 11"),
        (PROMPTS[:2], ["--quantize", "int8"], 'quantize was "none"'),
        (PROMPTS[1::-1], [], "the prompts are not the same"),
    ]:
        assert message in generate(*prompt_file(prompts), *flags, "--resume", folder=first.folder).error
    assert first.generations == before
