"""The cache of a server or a chat follows the model and the memory."""

import psutil
import pytest

import gaudi_spec
from gaudi_spec.engine import sizing
from tests.support.tiny import tiny_checkpoint
from tests.support.toy import ToyRunner, table, toy_engine


def sized(monkeypatch, tokens, rows=None, context=None, limit=131072, card=None, **traits):
    """With memory for this many tokens in all."""
    target = ToyRunner(table(50), max_context=limit)
    target.change(**traits)
    target.row_memory, target.free_device_memory = object, lambda: card and card / 0.6
    monkeypatch.setattr(sizing, "available_memory", lambda: tokens / 0.6)
    return sizing.size_cache(toy_engine(target), rows, context)[:2]


@pytest.mark.parametrize(
    ("tokens", "given", "expected"),
    [
        (10**7, {}, (4, 131072)),
        (200_000, {}, (4, 49152)),
        (100_000, {}, (3, 32768)),
        (50_000, {}, (2, 24576)),
        (1000, {}, (2, 4096)),
        (50_000, {"limit": 8000}, (4, 8000)),
        (1000, {"limit": 256}, (4, 256)),
        (50_000, {"rows": 1}, (1, 49152)),
        (50_000, {"context": 100_000}, (4, 100_000)),
        (1000, {"card": 10**7, "accelerator": True}, (4, 32768)),
        (10**7, {"card": 50_000, "accelerator": True}, (2, 24576)),
        (10**7, {"reads_capacity": True}, (4, 4096)),
    ],
)
def test_rows_and_context_fit_the_model_and_the_memory(monkeypatch, tokens, given, expected):
    assert sized(monkeypatch, tokens, **given) == expected


@pytest.mark.parametrize("runner", ["native", "torch"])
def test_a_cpu_takes_memory_only_as_rows_fill(tmp_path, runner):
    shape = {"num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 32, "num_hidden_layers": 2}
    model = tiny_checkpoint(tmp_path, max_position_embeddings=32768, **shape)
    engine, process = gaudi_spec.load(model, runner=runner, device="cpu"), psutil.Process()
    engine.generate([5] * 70, max_new_tokens=4)
    before = process.memory_info().rss
    engine.reserve(*sizing.size_cache(engine, 4, 32768)[:2])
    engine.generate([[first] * 70 for first in range(5, 9)], max_new_tokens=4, batch_size=4)
    assert process.memory_info().rss - before < engine.cache_bytes(4, 32768) / 10
