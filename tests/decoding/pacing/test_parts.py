"""The pacer's parts, each by itself."""

import pytest

from gaudi_spec.decoding.draft import Draft
from gaudi_spec.decoding.drafter import CONFIDENCE
from gaudi_spec.decoding.pacing.costs import Costs
from gaudi_spec.decoding.pacing.drafter_costs import DrafterCosts
from gaudi_spec.decoding.pacing.lag import weigh_by_lag
from gaudi_spec.decoding.pacing.payoff import Offer, Payoff
from gaudi_spec.decoding.pacing.record import Record, RowRecord
from tests.support.toy import ToyRunner, table

EACH_POSITION = Payoff(lambda lengths: 0.3 * sum(lengths))


def test_a_draft_is_cut_where_its_chance_falls_below_the_price_of_a_position():
    assert EACH_POSITION.best_cut([Offer([0.9, 0.5, 0.2])]) == (pytest.approx(0.8), [2])
    assert EACH_POSITION.best_cut([Offer([0.1, 0.05], required=2)]).lengths == [2]
    assert EACH_POSITION.best_cut([Offer([0.9, 0.5], weight=0.2), Offer([0.2, 0.1], weight=4)]).lengths == [0, 2]


def test_a_padded_width_is_filled_once_it_is_paid_for():
    padded = Payoff(lambda lengths: 1.0 * (sum(lengths) > 0) + 9 * (sum(lengths) > 3))
    assert padded.best_cut([Offer([0.8, 0.6, 0.1, 0.09])]).lengths == [3]


def test_a_likely_runner_up_takes_the_place_of_a_deep_draft():
    assert EACH_POSITION.best_branching_cut([0.55, 0.35, 0.31], {(0, 7): 0.4}, room=3) == (2, [(0, 7)])


@pytest.mark.parametrize(("step_price", "pays"), [(0.05, True), (0.9, False)])
def test_drafting_on_pays_only_if_a_step_is_cheap(step_price, pays):
    now = EACH_POSITION.best_cut([Offer()])
    worth, _ = EACH_POSITION.drafting_on([Offer()], now, {0: 15}, Record(CONFIDENCE), step_price)
    assert (worth > now.worth) == pays


def test_a_record_learns_each_grade_and_judges_nothing_after_a_miss():
    record, row = Record(CONFIDENCE), RowRecord()
    for _ in range(200):
        record.learn([(Draft("assistant", [1, 2, 3], [0.25, 0.95, 0.55]), [1, 9, 3], row)])
    doubtful, sure, unseen = (
        record.survival(Draft("assistant", [1], [evidence]))[0] for evidence in (0.25, 0.95, 0.55)
    )
    assert doubtful > 0.95 and sure < 0.05 and 0.3 < unseen <= 0.65


def test_a_row_that_keeps_missing_loses_trust_and_regains_it():
    row = RowRecord()
    for _ in range(12):
        row.observe(0.8, hit=False)
    assert row.trust < 0.25
    for _ in range(40):
        row.observe(0.8, hit=True)
    assert row.trust == 1


def test_the_fixed_cost_of_a_step_goes_to_the_rows_that_lag():
    costs = {"alone": 1.0, "together": 1.6}  # a position costs 0.2
    assert weigh_by_lag([50] * 4, [True] * 4, **costs) == pytest.approx([1] * 4)
    assert weigh_by_lag([50, 10, 10, 10], [True] * 4, **costs) == pytest.approx([2.5, 0.5, 0.5, 0.5])
    assert weigh_by_lag([50] * 4, [False, True, True, True], **costs) == pytest.approx([0.5] * 4)


def test_sizes_compare_alike_when_the_machine_slows_down():
    costs = Costs()
    for slowdown in [1] * 10 + [2] * 30:
        for size, seconds in ((1, 0.05), (6, 0.07)):
            costs.record_step(size, slowdown * seconds)
    assert costs.step(6) / costs.step(1) == pytest.approx(1.4, rel=0.05)
    assert costs.step(1) <= costs.step(3) <= costs.step(6)


def test_a_drafters_cost_is_guessed_from_its_weights_until_a_warm_step_is_timed():
    costs = Costs()
    costs.record_step(1, 2.0)
    drafter = DrafterCosts(costs, ToyRunner(table(2)), ToyRunner(table(2), cost=lambda _: 0.1))
    drafter.record(rows=1, steps=1, backlog=1, seconds=50, plain=1)
    assert drafter.step(1, plain=1) == pytest.approx(0.1)
    drafter.record(rows=1, steps=3, backlog=1, seconds=1.5, plain=1)
    assert drafter.step(1, plain=1) == pytest.approx(0.25)
