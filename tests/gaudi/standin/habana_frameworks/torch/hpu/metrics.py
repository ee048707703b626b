from collections import Counter
from types import SimpleNamespace

from habana_frameworks import card

fallbacks = Counter()  # by operation; the stand-in refuses what would fall back, so only a test adds to it


def metric_global(name):
    def stats():
        number = card.counts["graphs"] + len(card.recipes)
        return [("TotalNumber", number), ("TotalTime", 1000 * number), ("AvgTime", 1000)]

    def fallback_stats():
        return [("TotalNumber", fallbacks.total()), ("FallbackOps", dict(fallbacks))]

    source = {"graph_compilation": stats, "cpu_fallback": fallback_stats}.get(name)
    return source and SimpleNamespace(stats=source)
