import json
import random
from contextlib import contextmanager

import pytest

from gaudi_spec import Statistics
from gaudi_spec.errors import InputError
from gaudi_spec.jobs.journal import GENERATIONS, SETTINGS, open_journal
from gaudi_spec.jobs.outcome import Generation
from gaudi_spec.jobs.resume import Recipe
from tests.support.fuzz import spoiled

GENERATED = [
    Generation(1, 0, "b\u2028\n", "é", "bé", [3], "eos", statistics=Statistics(1, 1, rounds=2)),
    Generation(0, 1, "\ud800", error="not Unicode"),
    Generation(0, 0, [{"role": "user", "content": "a"}], "x", "ax", [1, 2], "length", statistics=Statistics(1, 2)),
]


@contextmanager
def journal(folder, resume=True, **settings):
    recipe = Recipe({"stop": ("a",), "do_sample": True, **settings}, {})
    with open_journal(folder, recipe, prompts=2, resume=resume) as book:
        book.begin()
        yield book


@pytest.fixture
def written(tmp_path):
    with journal(tmp_path) as book:
        for seconds, generation in enumerate(GENERATED):
            book.append(generation, seconds)
    return tmp_path / GENERATIONS


def test_reopened_journal_is_in_input_order(written):
    with journal(written.parent) as book:
        assert list(book) == GENERATED[::-1]
        assert (len(book), book.get(1, 1), book.seconds) == (3, None, 2)


def test_a_cut_at_any_byte_loses_only_the_unfinished_line(written):
    whole = written.read_bytes()
    for size in range(0, len(whole), 7):
        written.write_bytes(whole[:size])
        with journal(written.parent) as book:
            kept = len(book)
            assert kept == whole[:size].count(b"\n")
            for seconds, generation in list(enumerate(GENERATED))[kept:]:
                book.append(generation, seconds)
        assert written.read_bytes() == whole


@pytest.mark.parametrize(
    ("options", "message"), [({"resume": False}, "add --resume"), ({"seed": 2}, "seed was null and is now 2")]
)
def test_earlier_run_is_never_overwritten(written, options, message):
    before = written.read_bytes()
    with pytest.raises(InputError, match=message), journal(written.parent, **options):
        pass
    assert written.read_bytes() == before


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        (GENERATIONS, b'"format_version": 1', b'"format_version": 2', "line 1, is damaged or of another format"),
        (GENERATIONS, b'"index": 0', b'"index": 9', "line 2, is damaged"),
        (SETTINGS, b"{", b"", "missing or damaged"),
        (SETTINGS, b'"format_version": 2', b'"format_version": 3', "format version 3"),
    ],
)
def test_damage_is_named(written, name, old, new, message):
    path = written.with_name(name)
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(InputError, match=message), journal(written.parent):
        pass


def test_two_runs_cannot_share_a_folder(tmp_path):
    with journal(tmp_path), pytest.raises(InputError, match="Another run"), journal(tmp_path):
        pass


def test_spoiled_lines_and_settings_are_refused_or_fit_for_the_report(written):
    dice, refused = random.Random(0), 0
    line = json.loads(written.read_bytes().splitlines()[0])
    settings = json.loads(written.with_name(SETTINGS).read_bytes())
    for _ in range(200):
        documents = dice.choice([(spoiled(line, dice), settings), (line, spoiled(settings, dice))])
        for name, document in zip((GENERATIONS, SETTINGS), documents, strict=True):
            written.with_name(name).write_text(json.dumps(document) + "\n")
        try:
            with journal(written.parent) as book:
                (generation,) = book
                assert isinstance(generation.output.removesuffix(generation.text), str)
                assert (generation.statistics + Statistics()).tokens_per_second + book.seconds >= 0
        except InputError:
            refused += 1
    assert 0 < refused < 200
