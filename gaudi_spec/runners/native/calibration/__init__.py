"""Makes the most of four bits: which matrices need more, and how the others are rounded."""
