"""The public surface, pinned in surface.json. A release may add to it, and never removes or changes an entry."""

import dataclasses
import importlib
import inspect
import json
import socket
from pathlib import Path

import pytest

import gaudi_spec
from gaudi_spec import cli
from gaudi_spec.cli.parser import Parser
from gaudi_spec.options import LoadOptions

PINNED = json.loads(Path(__file__).with_name("surface.json").read_text())
ENGINE_METHODS = ("generate", "stream", "reserve", "reset", "advice", "close")


def flags(command):
    parser = Parser()
    importlib.import_module(cli.COMMANDS[command][0]).add_arguments(parser)
    return {
        " ".join(action.option_strings): f"{action.default!r}{f' of {list(action.choices)}' if action.choices else ''}"
        for action in parser._actions
        if action.dest != "help"
    }


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([one.replace(annotation=one.empty) for one in parameters]))


def api():
    found = {"__all__": sorted(gaudi_spec.__all__), "load's options": signature(LoadOptions)}
    for name in ("load", "adapt", "Settings", "GaudiOptions"):
        found[name] = signature(getattr(gaudi_spec, name))
    for name in ENGINE_METHODS:
        found[f"Engine.{name}"] = signature(getattr(gaudi_spec.Engine, name))
    for kind in (gaudi_spec.Completion, gaudi_spec.Token, gaudi_spec.Statistics):
        properties = [name for name, member in vars(kind).items() if isinstance(member, property)]
        members = [field.name for field in dataclasses.fields(kind)] + properties
        found[kind.__name__] = " ".join(name for name in members if name != "request")  # the loop's own
    return found


def routes(target):
    from gaudi_spec.web.server import app
    from gaudi_spec.web.server.options import ServerOptions

    built = []
    with pytest.MonkeyPatch.context() as patch, socket.create_server(("127.0.0.1", 0)) as listener:
        patch.setattr(app, "Gate", lambda application, *_: built.append(application))
        patch.setattr(app, "Service", lambda *_: None)
        app.build_server(gaudi_spec.load(target), ServerOptions("tiny"), listener)
    return sorted(f"{method} {route.path}" for route in built[0].routes for method in route.methods)


def stored_keys(target, assistant, folder):
    (folder / "prompts.txt").write_text("The quick\n")
    common = ["--model", target, "--assistant_model", assistant, "--max_new_tokens", 4, "--output_dir", folder]
    from_file = ["--prompt_file", folder / "prompts.txt"]
    for words in (["generate", "--prompt", "The quick", "--compare"], ["bench", *from_file]):
        assert cli.main([str(word) for word in (*words, *common)]) == 0
    results, bench = (json.loads((folder / name).read_text()) for name in ("results.json", "bench.json"))
    assert cli.main([str(word) for word in ("generate", *from_file, *common)]) == 0
    documents = {
        "results.json": results,
        "results.json: speculation": results["speculation"],
        "results.json: comparison": results["comparison"],
        "generations.jsonl": json.loads((folder / "generations.jsonl").read_text()),
        "bench.json": bench,
        "bench.json: summary": bench["summary"]["plain"]["all"],
    }
    return {name: " ".join(document) for name, document in documents.items()}


@pytest.mark.parametrize("command", sorted({*cli.COMMANDS, *PINNED["flags"]}))
def test_flags_and_their_defaults(command):
    assert flags(command) == PINNED["flags"][command]


def test_names_and_signatures():
    assert api() == PINNED["api"]


def test_the_engines_attributes(tiny_target):
    for runner in ("auto", "stock"):
        engine = gaudi_spec.load(tiny_target, runner=runner)
        assert engine.tokenizer.encode("a") and engine.statistics == gaudi_spec.Statistics()


def test_routes(tiny_target):
    assert routes(tiny_target) == PINNED["routes"]


def test_keys_of_the_files_that_users_keep(tiny_target, tiny_assistant, tmp_path):
    assert stored_keys(tiny_target, tiny_assistant, tmp_path) == PINNED["files"]
