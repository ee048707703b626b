from habana_frameworks import card
from habana_frameworks.clock import clock

calls = []  # the set-up calls, in order


def mark_step(device_str="", sync=False):
    with clock:
        card.flush()


def hpu_set_env(model=None):
    calls.append("hpu_set_env")


def hpu_initialize(model=None, mark_only_scales_as_const=False, optimizer=None, args=None):
    assert all(card.on_card(weight) for weight in model.parameters()), "hpu_initialize comes after the move"
    calls.append("hpu_initialize")
