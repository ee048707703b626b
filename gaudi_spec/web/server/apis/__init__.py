"""Each API translates its request into a `Query`, and the answer's events into its own format."""
