import os
import shutil
import warnings
from pathlib import Path

import pytest

from tests.support.tiny import tiny_checkpoint

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"


@pytest.fixture(scope="session")
def export(tmp_path_factory):
    """Export a checkpoint in this process, which saves importing optimum-intel each time."""

    def write(source, quantize="none"):
        from gaudi_spec.runners.openvino import exporter

        folder = tmp_path_factory.mktemp("export")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the tracer's
            exporter.write(Path(source), folder, quantize, exported=False)
        return str(folder)

    return write


@pytest.fixture(scope="session")
def exported_target(export, tiny_target):
    return export(tiny_target)


@pytest.fixture(scope="session")
def exported_assistant(export, tiny_assistant):
    return export(tiny_assistant, "int8")


@pytest.fixture(scope="session")
def exported_sliding(export, tmp_path_factory):
    return export(tiny_checkpoint(tmp_path_factory.mktemp("sliding"), "mistral", sliding_window=11))


@pytest.fixture
def spare_export(exported_target, tmp_path):
    """A copy that a test may damage."""
    return Path(shutil.copytree(exported_target, tmp_path / "spare"))


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """The folder of exports in an empty cache."""
    monkeypatch.setenv("GAUDI_SPEC_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "openvino" / "v2"
