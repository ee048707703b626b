"""What the ranks decide together."""

from gaudi_spec.runners.parallel import launch


def everywhere(holds: bool) -> bool:
    """Whether something holds on every rank. Every rank must ask."""
    if launch.world_size() == 1:
        return holds
    import torch.distributed as dist

    answers = [False] * launch.world_size()
    dist.all_gather_object(answers, holds)
    return all(answers)
