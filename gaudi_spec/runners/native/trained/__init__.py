"""Trained drafters on the native runner: further plans, beside a target that keeps their features."""
