"""The benchmark: interleaved runs of plain and assisted decoding, and their report."""
