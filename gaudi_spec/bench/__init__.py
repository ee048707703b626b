"""The race of plain against drafted decoding, and the benchmark that is built on it."""
