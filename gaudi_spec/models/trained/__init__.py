"""Trained drafters: small networks that read the target's hidden states. Their configs and tensors, made uniform."""
