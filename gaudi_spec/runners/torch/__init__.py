"""The torch runner: any transformers model, in fixed shapes over our own cache, on a CPU or an HPU."""

from gaudi_spec.runners.torch.loading import from_model, load
from gaudi_spec.runners.torch.support import check

__all__ = ["check", "from_model", "load"]
