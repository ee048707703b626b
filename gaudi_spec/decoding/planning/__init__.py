"""Decides what each round verifies. Start at planner.py."""
