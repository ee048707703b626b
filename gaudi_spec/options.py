"""How a model is loaded and executed. This module imports nothing heavy."""

import os
import re
from dataclasses import asdict, dataclass, field, fields
from numbers import Integral
from typing import Any

from gaudi_spec.errors import require, require_fields
from gaudi_spec.gaudi_options import GaudiOptions

DEVICES = ("auto", "cpu", "hpu")
RUNNERS = ("auto", "native", "torch", "general", "openvino", "stock")
PRECISIONS = ("none", "int8", "int4")
MAX_THREADS = 1024


@dataclass(frozen=True)
class LoadOptions:
    """The keyword arguments of `gaudi_spec.load`."""

    device: str = "auto"
    runner: str = "auto"
    quantize: str = "none"
    assistant_quantize: str | None = None  # None: the fastest that its runner has
    bf16: bool = False  # the torch runner computes in fp32 without it
    threads: int | None = None  # None: the physical cores that the process may use
    max_context: int | None = None  # bounds a prompt with its answer, and so the cache; None: the model's own
    revision: str | None = None  # the target's
    token: str | None = field(default=None, repr=False)
    trust_remote_code: bool = False
    trust_remote_code_tokenizer: bool = False
    peft_model: str | None = None
    attn_implementation: str | None = None
    torch_compile: bool = False
    deepspeed_config: str | None = None
    openvino_device: str | None = None  # None: the CPU. Giving one chooses the OpenVINO runner
    gaudi: GaudiOptions = field(default_factory=GaudiOptions)
    parse_special_tokens: bool = False  # those typed inside a chat's messages; otherwise they are text
    chat_template: str | None = None  # a Jinja file, in place of the target's own template

    def __post_init__(self) -> None:
        require(
            isinstance(self.gaudi, GaudiOptions),
            f"gaudi must be a gaudi_spec.GaudiOptions, not {type(self.gaudi).__name__}.",
        )
        for name in (
            "bf16",
            "trust_remote_code",
            "trust_remote_code_tokenizer",
            "torch_compile",
            "parse_special_tokens",
        ):
            require(getattr(self, name) in (True, False), f"{name} must be True or False.")
        for name in ("revision", "peft_model", "attn_implementation", "deepspeed_config", "chat_template"):
            require(isinstance(getattr(self, name), str | None), f"{name} must be a text.")
        for name, allowed in (("device", DEVICES), ("runner", RUNNERS), ("quantize", PRECISIONS)):
            value = getattr(self, name)
            require(value in allowed, f"{name} must be one of {', '.join(allowed)}, not {value!r}.")
        require(
            self.assistant_quantize in (None, *PRECISIONS),
            f"assistant_quantize must be one of {', '.join(PRECISIONS)}, not {self.assistant_quantize!r}.",
        )
        require(
            self.threads is None or (isinstance(self.threads, int) and 1 <= self.threads <= MAX_THREADS),
            f"threads must be a whole number from 1 to {MAX_THREADS}, not {self.threads!r}.",
        )
        require(
            self.max_context is None or (isinstance(self.max_context, int) and self.max_context >= 2),
            f"max_context must be a whole number of at least 2, not {self.max_context!r}.",
        )
        if self.openvino_device is not None:
            require(
                re.fullmatch(r"CPU|AUTO|[GN]PU(\.\d+)?", str(self.openvino_device).upper()),
                f"openvino_device must be CPU, GPU, GPU.N, NPU or AUTO, not {self.openvino_device!r}.",
            )
            require(self.runner in ("auto", "openvino"), f"openvino_device does not go with runner {self.runner}.")
            object.__setattr__(self, "runner", "openvino")

    def record(self) -> dict[str, Any]:
        """A flat mapping from flag names to values, without secrets."""
        values = asdict(self)
        del values["token"], values["gaudi"]
        values["model_revision"] = values.pop("revision")
        return values | self.gaudi.changed()


def read_options(keywords: dict[str, Any]) -> LoadOptions:
    """From a caller's keywords, where None leaves the default."""
    instead = {field.name: f"gaudi=gaudi_spec.GaudiOptions({field.name}=...)" for field in fields(GaudiOptions)}
    instead |= {"assistant_model": "assistant", "model_revision": "revision", "device_map": "device"}
    instead |= dict.fromkeys(("dtype", "torch_dtype"), "bf16 or quantize")
    require_fields(keywords, LoadOptions, "an option", instead)
    return LoadOptions(**{name: _plain(value) for name, value in keywords.items() if value is not None})


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return int(value) if isinstance(value, Integral) and not isinstance(value, bool) else value
