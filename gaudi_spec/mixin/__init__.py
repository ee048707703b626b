"""Our loop behind transformers' and optimum-habana's `model.generate`."""
