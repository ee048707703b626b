"""Chooses who drafts and how much, from measured time."""
