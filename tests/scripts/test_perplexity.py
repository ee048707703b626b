import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
import transformers

from tests.support.tiny import tiny_checkpoint

SCRIPT = Path(__file__).parents[2] / "scripts" / "perplexity.py"
TEXT = " ".join(str(number**3) for number in range(900))


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    model = tiny_checkpoint(tmp_path / "model", max_position_embeddings=512)
    (tmp_path / "text").write_text(TEXT)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["", model, str(tmp_path / "text"), *map(str, arguments), "--threads", "1"])
        runpy.run_path(str(SCRIPT), run_name="__main__")
        lines = (line.split(": ") for line in capsys.readouterr().out.splitlines())
        return {label: [*map(float, re.findall(r"[-\d.]+", figures))] for label, figures in lines}

    run.model = model
    return run


def test_perplexity_is_that_of_transformers_and_divergence_grows_as_bits_go(run):
    found = run(9, "--also", run.model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.model)
    ids = torch.tensor(tokenizer(TEXT).input_ids[: 9 * 512]).view(9, 512)
    logits = transformers.AutoModelForCausalLM.from_pretrained(run.model)(ids).logits.detach()
    loss = torch.nn.functional.cross_entropy(logits[:, 256:-1].flatten(0, 1), ids[:, 257:].flatten())
    assert found["none"] == [pytest.approx(loss.exp().item(), rel=1e-3), 9 * 255]
    assert 0 == found[run.model][4] < found["int8"][4] < found["int4"][4]


def test_kept_predictions_serve_only_the_same_tokens(run, tmp_path):
    keep = ("--quantize", "int8", "--keep", tmp_path / "kept")
    assert run(1, *keep) == run(1, *keep)
    assert run(1, *keep, "--context", 5)["none"][1] == 506
    assert len(list((tmp_path / "kept").iterdir())) == 2


def test_a_short_text_is_refused(run, tmp_path):
    (tmp_path / "text").write_text("Too short.")
    with pytest.raises(SystemExit, match="Give a text of at least 512"):
        run(1)
