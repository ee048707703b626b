"""Optional packages. This module imports nothing heavy."""

from importlib.util import find_spec

from gaudi_spec.errors import GaudiSpecError


def require_extra(extra: str, needed_by: str, *modules: str) -> None:
    """Name the missing modules and the command that adds them. None of them is imported."""
    if missing := [module for module in modules if find_spec(module) is None]:
        raise GaudiSpecError(
            f'{needed_by} needs {", ".join(missing)}. In the project\'s folder, run: pip install ".[{extra}]"'
        )
