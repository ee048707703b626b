"""Runners execute one model on one device. `base` defines what the loop expects of them."""
