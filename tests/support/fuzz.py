"""JSON documents with one thing wrong."""

ODD = [None, True, 0, -1, 2.5, 10**400, float("nan"), "", "x", "\ud800", [], [[]], [None], ["x"], {}, {"x": 1}]


def spoiled(document, dice):
    """A copy in which one value, at any depth, is dropped or replaced."""
    if not (isinstance(document, dict | list) and document):
        return dice.choice(ODD)
    copy = document.copy()
    key = dice.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
    harm = dice.random()
    if harm < 0.15:
        del copy[key]
    else:
        copy[key] = dice.choice(ODD) if harm < 0.4 else spoiled(copy[key], dice)
    return copy
