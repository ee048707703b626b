"""optimum-habana's profiling flags, on any device."""

from __future__ import annotations

import logging
from typing import Any, ClassVar

from gaudi_spec.gaudi_options import GaudiOptions

log = logging.getLogger(__name__)
FOLDER = "hpu_profile/generate"  # where optimum-habana's script leaves its traces


class Profiler:
    """Traces `profiling_steps` tokens, or whole sequences, for TensorBoard. With no steps it does nothing."""

    _running: ClassVar[Profiler | None] = None

    def __init__(self, gaudi: GaudiOptions, device: str) -> None:
        self._gaudi, self._device = gaudi, device
        self._profile: Any = None
        self._stepped_by_library = False

    def __enter__(self) -> Profiler:
        if self._gaudi.profiling_steps:
            from torch import profiler

            kinds = profiler.ProfilerActivity
            self._profile = profiler.profile(
                activities=[kinds.CPU, kinds.HPU] if self._device == "hpu" else [kinds.CPU],
                schedule=profiler.schedule(
                    wait=0, warmup=self._gaudi.profiling_warmup_steps, active=self._gaudi.profiling_steps, repeat=1
                ),
                on_trace_ready=profiler.tensorboard_trace_handler(FOLDER),
                record_shapes=self._gaudi.profiling_record_shapes,
            )
            self._profile.start()
            Profiler._running = self
        return self

    def __exit__(self, *_: object) -> None:
        if self._profile:
            Profiler._running = None
            self._profile.stop()
            if self._profile.step_num < self._gaudi.profiling_warmup_steps:
                log.warning("The run ended within --profiling_warmup_steps, so there is no trace. Lower it.")
            else:
                log.info("The profile is in %s.", FOLDER)

    def token(self) -> None:
        if self._profile and not self._gaudi.profile_whole_sequences and not self._stepped_by_library:
            self._profile.step()

    def sequence(self) -> None:
        if self._profile and self._gaudi.profile_whole_sequences:
            self._profile.step()

    @classmethod
    def step_for_library(cls) -> None:
        """The stock runner hands over its tokens late, so it steps the running profiler itself."""
        if (running := cls._running) and not running._gaudi.profile_whole_sequences:
            running._stepped_by_library = True
            running._profile.step()
