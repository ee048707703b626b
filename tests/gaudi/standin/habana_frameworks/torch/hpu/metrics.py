from types import SimpleNamespace

from habana_frameworks import card


def metric_global(name):
    def stats():
        number = card.counts["graphs"] + len(card.recipes)
        return [("TotalNumber", number), ("TotalTime", 1000 * number), ("AvgTime", 1000)]

    return SimpleNamespace(stats=stats) if name == "graph_compilation" else None
