import json
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import pytest

from gaudi_spec.cli import main


@dataclass
class Run:
    code: int
    out: str
    err: str
    folder: Path

    @property
    def results(self):
        assert self.code == 0, self.err
        return json.loads((self.folder / "results.json").read_bytes())

    @property
    def generations(self):
        lines = (self.folder / "generations.jsonl").read_bytes().splitlines()
        return sorted(map(json.loads, lines), key=lambda line: (line["index"], line["sample"]))

    @property
    def error(self):
        """The one message that a failed run ends with."""
        assert self.code in (1, 2), self.err
        assert self.err.count("Error: ") == 1 and "Traceback" not in self.err, self.err
        message = self.err.splitlines()[-1]
        assert message.startswith("Error: ") and len(message) < 600, self.err
        return message


@pytest.fixture
def generate(tiny_target, tmp_path, capsys):
    """Runs run_generation.py in this process, on the tiny target, into a fresh --output_dir. Later flags win."""
    numbers = count()

    def run(*flags, folder=None, length=12):
        folder = folder or tmp_path / f"out{next(numbers)}"
        base = ["--model_name_or_path", tiny_target, "--threads", 1, "--output_dir", folder]
        base += ["--max_new_tokens", length] * bool(length)
        capsys.readouterr()
        code = main([str(word) for word in (*base, *flags)], command="generate")
        return Run(code, *capsys.readouterr(), folder)

    return run
