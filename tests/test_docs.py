"""The manual's Python samples and its notebook run, and its links and commands lead somewhere."""

import re
from pathlib import Path

import pytest

import gaudi_spec
from gaudi_spec.cli import COMMANDS
from tests.test_surface import flags
from tests.web.rig import serving

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def samples(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))


def test_no_page_has_samples_that_go_untested():
    assert [page.name for page in PAGES if samples(page)] == sorted(
        ["extending.md", "how-it-works.md", "generate.md", "python-api.md", "serving.md"]
    )


@pytest.mark.real_model
@pytest.mark.parametrize(
    ("page", "expected"),
    [
        ("how-it-works.md", "1 assistant ' sea'"),
        ("extending.md", "F G H I J K L M N O P Q R S T U (12 of 12 drafts accepted in 3 rounds)"),
        ("python-api.md", "Paris"),
        ("generate.md", "powerful machines"),
    ],
)
def test_python_samples(page, expected, capsys):
    exec(samples(ROOT / "docs" / page), {})
    assert expected in capsys.readouterr().out


def test_the_client_sample_on_a_tiny_model(tiny_target, tiny_assistant, capsys, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serving(gaudi_spec.load(tiny_target, tiny_assistant)) as api:
        code = samples(ROOT / "docs/serving.md").replace("http://127.0.0.1:8000", api.url)
        assert api.url in code
        exec(code.replace("HuggingFaceTB/SmolLM2-1.7B-Instruct", "tiny"), {})
    assert re.search(r"\d+ drafts accepted", capsys.readouterr().out)


@pytest.mark.real_model
def test_the_tutorial():
    import nbclient
    import nbformat

    notebook = nbclient.execute(nbformat.read(ROOT / "docs/tutorial.ipynb", as_version=4), cwd=str(ROOT), timeout=600)
    printed = "".join(output.get("text", "") for cell in notebook.cells for output in cell.get("outputs", ()))
    assert "identical: True" in printed
    assert len(re.findall(r"x  True$", printed, re.MULTILINE)) == 4


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_commands_flags_and_files_that_a_page_shows_exist(page):
    text = page.read_text(encoding="utf-8").replace("\\\n", " ")
    for name in re.findall(r"(?<![\w/.-])(?:scripts|tests|docs|ds_configs)/[\w/-]+(?:\.\w+)+", text):
        assert (ROOT / name).exists(), name
    commands = "|".join(sorted(COMMANDS, key=len, reverse=True))
    for command, line in re.findall(rf"(?:gaudi-spec ({commands})|run_generation\.py)( [^`\n|&;#]*)", text):
        known = {flag for spellings in flags(command or "generate") for flag in spellings.split()} | {"--log_level"}
        assert set(re.findall(r" (--[\w-]+)", line)) <= known | {"--help"}, line
