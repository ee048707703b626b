"""Adapted models that version 0.1.0 pickled look for their options under this name."""

from gaudi_spec.gaudi_options import GaudiOptions

__all__ = ["GaudiOptions"]
