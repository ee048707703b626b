"""The round on a card: drafts and choices are made there, and the host reads back once. Start at sampler.py."""
