"""Any causal model, in transformers' own class and over transformers' own cache. Each row is read by itself."""
