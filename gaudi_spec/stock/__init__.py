"""The library's own `generate`, as an engine."""
