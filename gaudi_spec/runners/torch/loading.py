"""From a checkpoint or a loaded model to a runner that has been checked."""

from __future__ import annotations

import sys
from typing import Any

from gaudi_spec.errors import GaudiSpecError, UnsupportedError, first_line, require
from gaudi_spec.gaudi.detect import resolve_device
from gaudi_spec.models.checkpoint import Checkpoint
from gaudi_spec.options import LoadOptions
from gaudi_spec.runners.torch.launch import CompilingLauncher
from gaudi_spec.runners.torch.runner import TorchRunner
from gaudi_spec.runners.torch.self_check import self_check
from gaudi_spec.runners.torch.step import Step
from gaudi_spec.runners.torch.support import TESTED_FAMILIES, check
from gaudi_spec.runners.torch.weights import Group, read_model, use_threads


def load(
    checkpoint: Checkpoint, options: LoadOptions, quantize: str, *, assistant: bool = False, group: Group | None = None
) -> TorchRunner:
    """Raises `UnsupportedError` if the model turns out not to run rightly over slots."""
    check(checkpoint.config, options, quantize)
    if resolve_device(options) == "hpu":
        from gaudi_spec.gaudi import loading

        return loading.load(checkpoint, options, assistant, group)
    use_threads(options)
    return _on_cpu(read_model(checkpoint, options, assistant=assistant, group=group), options, assistant, group)


def from_model(
    model: Any, options: LoadOptions, quantize: str, *, assistant: bool = False, group: Group | None = None
) -> TorchRunner:
    """A runner over the model's own weights, on their device. The model is left as it is."""
    check(model.config, options, quantize)
    device = model.device.type
    require(device in ("cpu", "hpu"), f"The model is on {device}. Move it to cpu or hpu.")
    if device == "hpu":
        from gaudi_spec.gaudi import loading

        return loading.from_model(model, options, assistant, group)
    if options.threads:
        use_threads(options)
    return _on_cpu(model, options, assistant, group)


def _on_cpu(model: Any, options: LoadOptions, assistant: bool, group: Group | None) -> TorchRunner:
    family = model.config.model_type
    if "optimum.habana.transformers.modeling_utils" in sys.modules and not group:
        from gaudi_spec.gaudi import classes

        if not classes.is_unpatched(model):  # optimum-habana's classes and patches are for an HPU
            model = classes.convert_class(
                model, classes.unpatched_class(family), options.attn_implementation or "eager"
            )
    trusted = family in TESTED_FAMILIES and type(model).__module__.startswith("transformers.")
    runner = problem = raised = None
    try:
        step = Step(model)
        runner = TorchRunner(model, step, assistant=assistant)
        if not trusted and not (verdict := self_check(runner)).passed:
            problem = f"its {verdict}."
    except UnsupportedError as error:
        problem = raised = f"{error}."
    except (GaudiSpecError, MemoryError):
        raise
    except Exception as error:  # a model's own code can fail in any way on a cache that it does not know
        problem = raised = first_line(error)
    agreed = group.agree(problem is None, raised) if group else problem is None
    if runner is None or not agreed:
        raise UnsupportedError(f"{family} does not run over a cache that can be rolled back: {problem or 'see above'}")
    if options.torch_compile:
        return TorchRunner(model, step, CompilingLauncher, assistant=assistant)
    return runner
