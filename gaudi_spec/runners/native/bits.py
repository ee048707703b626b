"""What the last bits of the logits depend on, beside the model and the instruction set.

`--resume` records it, since at int8 a last bit soon changes the text. tests/runners/native/test_bits.py pins the rest.
"""

ROUNDING = 2  # of int4 and quantized checkpoints. Raise it when a release gives their weights other values
