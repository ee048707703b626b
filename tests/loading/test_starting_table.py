import numpy as np
import pytest

import gaudi_spec
from gaudi_spec.decoding.loop import Loop
from gaudi_spec.drafters.recycled import RecycledTokens
from gaudi_spec.loading import starting_table


@pytest.fixture
def load(tiny_target, tmp_path, monkeypatch):
    """As for a large model. The kernels stay in the usual cache."""
    monkeypatch.setattr(starting_table, "cache_dir", lambda: tmp_path)
    monkeypatch.setattr(starting_table, "_LEAST_BYTES", 0)
    monkeypatch.setattr(starting_table, "_CONTEXTS", 1000)
    return lambda assistant=None: gaudi_spec.load(tiny_target, assistant, runner="native")


def test_it_is_made_once_where_lookup_will_draft_and_changes_no_text(load, tiny_assistant, tmp_path, monkeypatch):
    plain = load()
    assert not (plain.recycled.start or load(tiny_assistant).recycled.start or list(tmp_path.iterdir()))
    made = load("auto").recycled.start
    monkeypatch.setattr(starting_table, "_learn", None)
    engine = load("auto")
    assert len(made) > 300 and engine.recycled.start.keys() == made.keys()
    assert all(engine.recycled.start[key] == pytest.approx(made[key], abs=1e-5) for key in made)
    job = {"max_new_tokens": 4, "num_assistant_tokens": 2, "prompt_lookup": True}
    cold, started = (one.generate("The fox", **job) for one in (plain, engine))
    assert cold.token_ids == started.token_ids and cold.drafted == 0 < started.drafted
    assert engine.recycled.start.keys() == made.keys()


def test_it_learns_from_every_round_though_drafts_do_not_pay(load, monkeypatch):
    """The planner skips rounds while it finds nothing to draft."""
    rounds, advance, observe = [], Loop.advance, RecycledTokens.observe
    monkeypatch.setattr(Loop, "advance", lambda loop: rounds.append(0) or advance(loop))
    monkeypatch.setattr(RecycledTokens, "observe", lambda *given: rounds.__setitem__(-1, 1) or observe(*given))
    load("auto")
    assert all(rounds[rounds.index(1) :])


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:300], lambda data: b"x" + data])
def test_a_damaged_one_is_made_again(load, tmp_path, damage):
    made = load("auto").recycled.start
    (file,) = tmp_path.glob("recycled/*")
    file.write_bytes(damage(file.read_bytes()))
    assert len(load("auto").recycled.start) > len(made) / 2 and len(np.load(file)) > len(made) / 2


def test_tokens_outside_the_vocabulary_are_left_out(load, tmp_path):
    load("auto")
    (file,) = tmp_path.glob("recycled/*")
    np.save(file, np.load(file) + np.int32(10**6))
    assert not any(load("auto").recycled.start.values())
