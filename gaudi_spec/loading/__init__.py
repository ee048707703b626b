"""From names or live models to an engine: which runner serves, and what to fall back on."""
