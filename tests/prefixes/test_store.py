"""Prefixes that outlive their rows, on the real runners."""

import os
import random
import stat
from dataclasses import replace
from functools import cache

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig

import gaudi_spec
from gaudi_spec import Settings
from gaudi_spec.decoding.request import owner_of
from gaudi_spec.errors import InputError
from gaudi_spec.prefixes.ledger import Entry, Ledger
from gaudi_spec.prefixes.matching import BLOCK
from gaudi_spec.prefixes.store import PrefixStore
from tests.support.families import new_checkpoint
from tests.support.random_drafters import random_drafter
from tests.support.tiny import tiny_checkpoint, tiny_tokenizer

END, PLENTY, OWNER = 0, 10**9, owner_of("key")
SYSTEM = [*random.Random(0).choices(range(8, 300), k=299), END]
BLOCKS = len(SYSTEM) // BLOCK * BLOCK
JOB = Settings(max_new_tokens=6, eos_token_ids=[END], ignore_eos=True, logprobs=0, prompt_lookup=False)


def asking(question, system=SYSTEM):
    return [*system, *[question] * 5, END, 3, 4]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    tokenizer = tiny_tokenizer()

    @cache
    def saved(name="llama", **changes):
        make = tiny_checkpoint if name == "llama" else new_checkpoint
        return make(tmp_path_factory.mktemp(name), name, tokenizer=tokenizer, max_position_embeddings=2048, **changes)

    return saved


def start(model, assistant=None, folder=None, memory=PLENTY, disk=PLENTY, capacity=1024, runner="native", **options):
    engine = gaudi_spec.load(model, assistant, runner=runner, device="cpu", threads=1, **options)
    engine.store = PrefixStore(memory, folder, disk)
    engine.keep_prefixes(engine.store)
    engine.reserve(1, capacity)
    return engine


def answer(engine, prompt, owner=OWNER, drafts=0):
    request = engine.prompts.request(prompt, replace(JOB, num_assistant_tokens=drafts))
    return list(engine.run([replace(request, owner=owner)]))[-1].completion


def cold(engine, prompt):
    return answer(engine, prompt, owner_of("nobody", str(random.random())))


def files(folder):
    return sorted(folder.rglob("*.prefix"), key=lambda file: -file.stat().st_mtime_ns)


@pytest.mark.parametrize(
    ("runner", "name", "reused"),
    [
        ("native", "llama", BLOCKS),
        ("native", "qwen3_5", len(SYSTEM)),
        ("native", "lfm2", len(SYSTEM)),
        ("native", "gemma4-e2b", len(SYSTEM)),
        ("torch", "llama", BLOCKS),
        ("torch", "qwen3_5", len(SYSTEM)),
    ],
)
def test_a_prompt_outlives_its_row_and_a_restart_and_gives_a_cold_runs_answer(saved, tmp_path, runner, name, reused):
    def check(engine, question):
        warm, fresh = answer(engine, asking(question)), cold(engine, asking(question))
        assert (warm.cached_tokens, fresh.cached_tokens, warm.token_ids) == (reused, 0, fresh.token_ids)
        assert warm.logprobs == (fresh.logprobs if runner == "native" else pytest.approx(fresh.logprobs, abs=1e-4))

    engine = start(saved(name), folder=tmp_path, runner=runner)
    answer(engine, asking(10))
    answer(engine, [9] * 400)
    check(engine, 11)
    engine.store.close()
    engine = start(saved(name), folder=tmp_path, runner=runner, memory=0, capacity=1152)
    check(engine, 12)
    assert answer(engine, asking(12), owner_of("key", "salt")).cached_tokens == 0


def test_a_row_takes_from_the_store_only_what_it_lacks(saved):
    engine, longer = start(saved()), [*SYSTEM, *SYSTEM]
    answer(engine, asking(10, longer))
    assert answer(engine, asking(11)).cached_tokens == len(SYSTEM)
    warm = answer(engine, asking(12, longer))
    assert (warm.cached_tokens, warm.logprobs) == (9 * BLOCK, cold(engine, asking(12, longer)).logprobs)


def test_a_recurrent_state_is_stored_where_a_prompt_parts_from_a_stored_text(saved):
    engine, counts = start(saved("qwen3_5")), []
    for question in (10, 11, 12):
        counts.append(answer(engine, [*SYSTEM[:-1], *[question] * 300, END, 3]).cached_tokens)
        answer(engine, [9] * 20)
    assert counts == [0, 0, BLOCKS]


def test_the_assistant_keeps_its_share_and_drafts_as_before(saved, monkeypatch):
    engine, starts = start(saved(), saved(noise=0.03)), []
    first = answer(engine, asking(10), drafts=3)
    answer(engine, [9] * 400, drafts=3)
    step = engine.assistant.step
    monkeypatch.setattr(engine.assistant, "step", lambda windows: (starts.append(windows[0].start), step(windows))[1])
    again = answer(engine, asking(10), drafts=3)
    assert (min(starts), again.accepted, again.drafted) == (BLOCKS, first.accepted, first.drafted)


@pytest.mark.parametrize("runner", ["native", "torch"])
def test_a_trained_drafters_features_come_back_with_the_targets_blocks(saved, tmp_path, runner):
    drafter = random_drafter(tmp_path / "drafter", "eagle3", AutoConfig.from_pretrained(saved()))
    engine, drafted = start(saved(), drafter, runner=runner), []
    step = engine.assistant.step
    engine.assistant.step = lambda windows: (drafted.append(logits := step(windows)), logits)[1]
    answer(engine, asking(10), drafts=2)
    first = torch.cat(drafted)
    answer(engine, [9] * 400, drafts=2)
    drafted.clear()
    assert answer(engine, asking(10), drafts=2).cached_tokens == BLOCKS
    torch.testing.assert_close(torch.cat(drafted), first, atol=1e-4, rtol=1e-4)


def test_a_long_prompt_outlasts_more_short_ones_than_the_store_holds(saved):
    engine = start(saved(), memory=0)
    block = engine.target.row_memory().block_bytes + 512
    engine = start(saved(), memory=8 * block)
    answer(engine, asking(10))
    for other in range(12):
        answer(engine, [20 + other] * 70)
        assert engine.store.memory.total <= 8 * block
    assert answer(engine, asking(11)).cached_tokens == BLOCKS
    for other in range(8):
        answer(engine, [20 + other] * 700, owner_of("another key", str(other)))
    assert answer(engine, asking(12)).cached_tokens == BLOCKS


@pytest.fixture
def filled(saved, tmp_path):
    engine = start(saved(), folder=tmp_path)
    answer(engine, asking(10))
    engine.store.close()
    assert len(files(tmp_path)) == BLOCKS // BLOCK
    return tmp_path


DAMAGE = {
    "a bit": lambda data, _: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
    "cut short": lambda data, _: data[:-1],
    "empty": lambda *_: b"",
    "another version": lambda data, _: data[:17] + b"\2" + data[18:],
    "another block's file": lambda _, other: other,
}


@pytest.mark.parametrize("damage", [*DAMAGE, "deleted"])
def test_a_damaged_file_costs_only_what_follows_it_and_is_written_anew(saved, filled, damage):
    engine, (first, _, third, _) = start(saved(), folder=filled, memory=0), files(filled)
    whole = third.read_bytes()
    third.write_bytes(DAMAGE[damage](whole, first.read_bytes())) if damage in DAMAGE else third.unlink()
    warm = answer(engine, asking(11))
    assert (warm.cached_tokens, warm.logprobs) == (2 * BLOCK, cold(engine, asking(11)).logprobs)
    engine.store.close()
    assert third.read_bytes() == whole


@pytest.mark.parametrize(
    ("changes", "options"),
    [({"noise": 1e-4}, {}), ({"rms_norm_eps": 1e-3}, {}), ({}, {"quantize": "int8"}), ({}, {"runner": "torch"})],
)
def test_nothing_is_taken_from_a_model_whose_bits_differ(saved, filled, changes, options):
    assert answer(start(saved(**changes), folder=filled, **options), asking(10)).cached_tokens == 0


def test_the_folder_is_private_and_bounded_and_other_files_are_left_alone(saved, filled):
    first, second, *_ = kept = files(filled)
    folder = first.parent
    assert {stat.S_IMODE(path.stat().st_mode) for path in (folder, *kept)} == {0o700, 0o600}
    (folder / "notes.txt").write_text("mine")
    (folder / f"{first.stem}.77.prefix-partial").write_bytes(first.read_bytes()[:100])  # as a kill leaves it
    engine = start(saved(), folder=filled, disk=2 * (first.stat().st_size + 4096))
    assert answer(engine, asking(11)).cached_tokens == 2 * BLOCK
    engine.store.close()
    assert {path.name for path in folder.iterdir()} == {first.name, second.name, "notes.txt"}


def test_a_folder_that_others_could_read_or_that_cannot_be_made_is_refused(tmp_path):
    (tmp_path / "gaudi-spec-prefixes").symlink_to(tmp_path)
    (tmp_path / "file").touch()
    for parent, reason in ((tmp_path, "a link or another user's"), (tmp_path / "file", "Cannot write")):
        with pytest.raises(InputError, match=reason):
            PrefixStore(0, parent, PLENTY)


def test_a_disk_that_fails_is_reported_once_and_answers_go_on(saved, tmp_path, caplog):
    engine = start(saved(), folder=tmp_path)
    os.rmdir(tmp_path / "gaudi-spec-prefixes")
    first = answer(engine, asking(10))
    answer(engine, [9] * 100)
    assert answer(engine, asking(10)).logprobs == first.logprobs
    engine.store.close()
    assert sum("Cannot keep prefixes" in message for message in caplog.messages) == 1


@given(st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 9), st.integers(1, 12), st.integers(0, 20))))
def test_a_ledger_keeps_its_bound_and_evicts_only_from_an_account_above_its_share(offers):
    def evict(entry):
        assert sum(size for one, size in kept.items() if one.account == entry.account) > 10
        del kept[entry]

    kept, ledger = {}, Ledger(20, evict)
    for account, key, size, rank in offers:
        if (entry := Entry(account, bytes([key]))) in ledger:
            ledger.promote(entry, rank)
            continue
        kept[entry] = size
        if not ledger.admit(entry, size, rank):
            del kept[entry]
        assert ledger.total == sum(kept.values()) <= 20 and all(one in ledger for one in kept)
