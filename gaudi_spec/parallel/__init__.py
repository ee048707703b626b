"""Tensor parallelism: DeepSpeed shards the target, rank 0 decodes, and the other ranks execute its steps."""
