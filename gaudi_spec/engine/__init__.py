"""The public face of the loop. Only `engine.py` imports torch."""
