"""The backend behind each runner's name. Each is imported only when asked for, as it may be slow or not installed."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

from gaudi_spec.runners.backend import Backend

if TYPE_CHECKING:
    from gaudi_spec.runners.torch.backend import TorchBackend


def find_backend(runner: str, device: str, *, sharded: bool = False) -> Backend:
    if sharded:
        from gaudi_spec.parallel.backend import ShardedBackend

        return ShardedBackend(_torch_backend(device))
    if runner == "native":
        from gaudi_spec.runners.native.backend import NativeBackend

        return NativeBackend()
    if runner == "general" and device == "hpu":
        from gaudi_spec.gaudi.general import GaudiGeneralBackend

        return GaudiGeneralBackend()
    if runner in ("general", "stock"):
        from gaudi_spec.runners.general.backend import GeneralBackend

        return GeneralBackend(plain=runner == "stock")
    if runner == "openvino":
        from gaudi_spec.runners.openvino.backend import OpenVinoBackend

        return OpenVinoBackend()
    if device == "cpu" and "optimum.habana.transformers.modeling_utils" in sys.modules:
        from gaudi_spec.gaudi.cpu_backend import UnpatchingBackend

        return UnpatchingBackend()
    return _torch_backend(device)()


def _torch_backend(device: str) -> type[TorchBackend]:
    if device == "hpu":
        from gaudi_spec.gaudi.backend import GaudiBackend

        return GaudiBackend
    from gaudi_spec.runners.torch.backend import TorchBackend

    return TorchBackend
