"""What the last bits of the logits depend on, beside the model and the instruction set.

`--resume` records it, since at int8 a last bit soon changes the text. tests/runners/native/test_bits.py pins the rest.
"""

from collections.abc import Iterator
from contextlib import contextmanager

ROUNDING = 2  # of int4 and quantized checkpoints. Raise it when a release gives their weights other values

# Attention is summed in parts of so many slots, which threads can share. With 0 it is one sum, as before version 0.2.
attention_split = 256


@contextmanager
def unsplit_attention() -> Iterator[None]:
    """For the models that are loaded meanwhile."""
    global attention_split
    usual, attention_split = attention_split, 0
    try:
        yield
    finally:
        attention_split = usual
