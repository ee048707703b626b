import torch


def manual_seed_all(seed):
    torch.default_generator.manual_seed(seed)
