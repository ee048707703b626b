"""Assisted (speculative) decoding for causal language models, on Intel Gaudi and on CPUs."""
