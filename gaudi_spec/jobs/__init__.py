"""The `generate` job, with its journal and its report."""
