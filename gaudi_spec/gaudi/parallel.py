"""What DeepSpeed needs from Intel's software."""

from typing import Any

# optimum-habana's classes for these reduce in a step of their own, and FP8 measurements made with its script expect it.
_SCOPED_FAMILIES = ("llama", "falcon", "qwen2", "starcoder2", "gemma")


def register_hccl() -> None:
    """Make the hccl backend known to torch.distributed, and give this rank the card of its local rank."""
    import habana_frameworks.torch.core
    import habana_frameworks.torch.distributed.hccl  # noqa: F401


def scope_reductions(model: Any) -> None:
    """Split each reducing layer into its product and its sum. transformers' own classes would never call the sum."""
    if not type(model).__module__.startswith("optimum.habana") or model.config.model_type not in _SCOPED_FAMILIES:
        return
    from deepspeed.module_inject.layers import LinearAllreduce
    from optimum.habana.transformers.models.modeling_all_models import ScopedLinearAllReduce

    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) is LinearAllreduce:
                setattr(parent, name, ScopedLinearAllReduce(mod=child))
