"""Optional packages. This module imports nothing heavy."""

from importlib.util import find_spec
from pathlib import Path

from gaudi_spec.errors import GaudiSpecError


def require_extra(extra: str, needed_by: str, *modules: str) -> None:
    """Name the missing modules and the command that adds them. None of them is imported."""
    if missing := [module for module in modules if find_spec(module) is None]:
        raise GaudiSpecError(f"{needed_by} needs {', '.join(missing)}. {how_to_install(extra)}")


def how_to_install(extra: str) -> str:
    """pip finds the extras of a package that is installed already without fetching it again."""
    in_checkout = Path(__file__).parents[2].joinpath("run_generation.py").is_file()
    if in_checkout:
        return f'In the project\'s folder, run: pip install ".[{extra}]"'
    return f'Run: pip install "gaudi-spec[{extra}]"'
