"""The planner's parts, each by itself."""

import pytest

from gaudi_spec.decoding.drafter import Drafter, ModelDrafter
from gaudi_spec.decoding.planning import opening
from gaudi_spec.decoding.planning.chances import Chances
from gaudi_spec.decoding.planning.costs import Costs, DrafterCosts
from gaudi_spec.decoding.planning.payoff import Payoff, weigh_by_lag
from gaudi_spec.decoding.tree import Tree
from tests.support.toy import ToyRunner, table
from tests.support.trees import row_of


class Free(Drafter):
    def grow(self, nodes, depth):
        raise AssertionError


class Model(Free, ModelDrafter):
    runner = ToyRunner(table(2), cost=lambda _: 0.1)


FREE, OTHER, MODEL = Free(), Free(), Model()


def tree_of(odds, size=31, worth=1.0, **settings):
    """`odds` has those of each node, by its path as a string of digits."""
    tree = Tree(row_of([1], **settings), 15, size)
    tree.root.chance = worth
    nodes = {"": tree.root}
    for path, own in odds.items():
        nodes[path] = nodes[path[:-1]].add(int(path[-1]), FREE, own)
        nodes[path].odds = own
    tree.rank()
    return tree


def each_position(*trees):
    return Payoff(trees, 1, lambda widths: 0.3 * (sum(widths) - len(widths)))


def test_a_tree_is_cut_where_a_nodes_chance_falls_below_the_price_of_a_position():
    tree = tree_of({"1": 0.55, "2": 0.4, "12": 0.6, "123": 0.5, "24": 0.9})
    cut = each_position(tree).cut()
    assert cut.counts == [4] and cut.worth == pytest.approx(0.55 + 0.4 + 0.33 + 0.36 - 4 * 0.3)
    draft = tree.draft(4)
    assert (draft.tokens, draft.parents, draft.depths) == ([1, 2, 2, 4], [-1, 0, -1, 2], [1, 2, 1, 2])
    assert draft.child(2, 4) == 3 and draft.child(0, 4) is None


def test_a_runner_that_cannot_branch_gets_the_likeliest_branch():
    assert tree_of({"1": 0.4, "2": 0.55, "12": 0.9, "24": 0.5}, size=0).draft(9).tokens == [2, 4]


def test_a_fixed_length_is_verified_however_unlikely():
    assert each_position(tree_of({"1": 0.1, "12": 0.1}, size=0, num_assistant_tokens=2)).cut().counts == [2]


def test_a_batchs_positions_go_to_the_best_nodes_of_any_row():
    ahead, behind = tree_of({"1": 0.9, "12": 0.5}, worth=0.2), tree_of({"1": 0.2, "12": 0.5}, worth=4)
    assert each_position(ahead, behind).cut().counts == [0, 2]


def test_a_padded_width_is_filled_once_it_is_paid_for():
    tree = tree_of({"1": 0.8, "12": 0.75, "2": 0.1, "3": 0.09})
    assert Payoff([tree], 1, lambda widths: (widths[0] > 1) + 9 * (widths[0] > 4)).cut().counts == [3]


@pytest.mark.parametrize("method", [Payoff.of_step, Payoff.of_branches])
@pytest.mark.parametrize(("cost", "pays"), [(0.05, True), (0.9, False)])
def test_opening_a_node_pays_only_if_a_step_is_cheap(method, cost, pays):
    payoff = each_position(tree := tree_of({}))
    gain, depth = method(payoff, {tree.root: 0.75}, 0.75, payoff.cut(), cost, cost)
    assert (gain > 0) == (3 <= depth <= 5) == pays


def test_a_card_looks_past_a_depth_that_leaves_its_window_half_empty():
    tree = tree_of({})
    payoff = Payoff([tree], 1, lambda widths: 0 if widths[0] == 1 else 0.3 if widths[0] == 2 else 0.9)
    forecasts = [(depth, [0.7**level for level in range(1, depth + 1)]) for depth in range(1, 4)]
    assert payoff.of_fixed_trees({tree.root: 0.7}, forecasts, payoff.cut(), 0.05, 0.05)[1:] == (3, 3)


def test_a_full_tree_takes_no_guess_that_could_not_enter_it():
    tree = tree_of({"1": 0.5, "2": 0.3}, size=2, num_assistant_tokens=3)
    tree.root.add_likely([(3, 0.2), (4, 0.01)], OTHER)
    assert list(tree.root.children) == [1, 2, 3]


def odds_of(chances, row, *evidence):
    tree = Tree(row, 15, 31)
    for drafter, confidence in evidence:
        node = tree.root.add(7, drafter, confidence)
    chances.weigh(tree)
    return node.odds


def test_two_drafters_that_agree_make_one_likelier_node():
    row, chances = row_of([1]), Chances()
    assert odds_of(chances, row, (FREE, 0.5), (OTHER, 0.4)) > odds_of(chances, row, (FREE, 0.5)) == 0.5


def test_chances_are_learned_by_evidence_and_nothing_is_judged_after_a_miss():
    chances = Chances()
    for _ in range(200):
        tree = Tree(row_of([1]), 15, 31)
        tree.root.add(1, FREE, 0.25).add(2, FREE, 0.95).add(3, FREE, 0.55)
        chances.learn(tree, [1, 9, 3])
    doubtful, sure, unseen = (odds_of(chances, row_of([1]), (FREE, one)) for one in (0.25, 0.95, 0.55))
    assert doubtful > 0.9 and sure < 0.1 and 0.3 < unseen <= 0.55


def test_a_batchs_last_rows_do_not_drown_out_the_rest():
    chances = Chances()
    for at in range(10 * 64):
        tree = Tree(row_of([1]), 15, 31)
        tree.root.add(1, MODEL, 0.8)
        tree.root.opened = (MODEL,)
        chances.learn(tree, [1 if at % 64 < 48 else 9], rows=64)
    assert chances.acceptance(MODEL) == pytest.approx(0.75, abs=0.02)


def test_a_row_that_keeps_missing_is_expected_to_until_it_hits_again():
    chances, row = Chances(), row_of([1])

    def rounds(count, token, row):
        for _ in range(count):
            tree = Tree(row, 15, 31)
            tree.root.add(1, FREE, 0.8)
            chances.learn(tree, [token])

    rounds(100, 1, row_of([2]))
    rounds(12, 9, row)
    assert chances.ease(row) < 0.25
    rounds(40, 1, row)
    assert chances.ease(row) == 1


def test_no_position_is_spent_on_the_end_of_the_text():
    assert odds_of(Chances(), row_of([1], eos_token_ids=[7]), (FREE, 0.9)) == 0


def odds_among(row, confidences):
    tree = Tree(row, 15, 31)
    nodes = [tree.root.add(token, FREE, confidence) for token, confidence in confidences.items()]
    Chances().weigh(tree)
    return [node.odds for node in nodes]


def test_a_token_that_cannot_come_takes_no_odds_from_its_siblings():
    assert odds_among(row_of([1], eos_token_ids=[7]), {7: 0.9, 2: 0.8}) == [0, pytest.approx(0.8)]


def test_a_sure_guess_gives_little_way_to_a_doubtful_rival():
    sure, doubtful = odds_among(row_of([1]), {1: 0.98, 2: 0.4})
    assert sure > 0.97 and sure + doubtful == pytest.approx(1)


def test_a_model_reads_on_through_sure_guesses_at_a_price_that_doubtful_ones_do_not_repay():
    model = Model()
    model.tree_size, model.reads_paths = 31, True

    def deepest(odds):
        tree = tree_of({"1" * depth: odds for depth in range(1, 7)}, max_new_tokens=30)
        return max(len(node.path) for node in opening.for_model(tree, model, 15, 0.8, floor=0.1, price=0.4))

    assert deepest(0.99) == 6 and deepest(0.7) < 6


def test_the_fixed_cost_of_a_step_goes_to_the_rows_that_lag():
    costs = {"alone": 1.0, "together": 1.6}  # a position costs 0.2
    assert weigh_by_lag([50] * 4, [True] * 4, **costs) == pytest.approx([1] * 4)
    assert weigh_by_lag([50, 2, 2, 2], [True] * 4, **costs) == pytest.approx([2.5, 0.5, 0.5, 0.5], abs=0.15)
    assert weigh_by_lag([100, 95, 95, 95], [True] * 4, **costs) == pytest.approx([1] * 4, abs=0.1)  # too early to tell
    assert weigh_by_lag([50] * 4, [False, True, True, True], **costs) == pytest.approx([0.5] * 4)


def test_sizes_compare_alike_when_the_machine_slows_down():
    costs = Costs(ToyRunner(table(2)))
    for slowdown in [1] * 10 + [2] * 30:
        for size, seconds in ((1, 0.05), (6, 0.07)):
            costs.record_step([size], slowdown * seconds)
    assert costs.of_windows([6]) / costs.plain(1) == pytest.approx(1.4, rel=0.05)
    assert costs.plain(1) <= costs.of_windows([3]) <= costs.of_windows([6])


def test_on_a_card_few_wide_rows_do_not_set_the_price_of_many_narrow_ones():
    costs = Costs(target := ToyRunner(table(2), asynchronous=True))
    target.reserve(32, 8)
    for widths, seconds in [([1] * 32, 1), ([4] * 32, 2)] * 3 + [([16] * 8, 1.2), ([4] * 8, 1.1)] * 20:
        costs.record_step(widths, seconds)
    assert costs.of_windows([4] * 32) / costs.plain(32) == pytest.approx(2)


def test_a_models_cost_is_guessed_from_its_weights_until_a_warm_step_is_timed():
    costs = Costs(target := ToyRunner(table(2)))
    costs.record_step([1], 2.0)
    model = DrafterCosts(costs, target, MODEL)
    for seconds, step in ((50, 0.1), (1.5, 0.25)):
        assert model.is_due(rows=1, backlog=0)
        model.record(rows=1, nodes=1, steps=3, backlog=0, seconds=seconds)
        assert model.of_steps(1, 1) == pytest.approx((step, step))
