"""The torch runner: any transformers model, in fixed shapes over our own cache, on a CPU or an HPU."""
