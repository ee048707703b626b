"""Check this machine, and say what to do about each problem. On a Gaudi, also try the card and write a report."""

from __future__ import annotations

import argparse
import os
import platform
import re
import traceback
from collections.abc import Iterator
from io import BytesIO
from pathlib import Path
from typing import NamedTuple

from gaudi_spec import __version__
from gaudi_spec.bench.measurements import TOPIC
from gaudi_spec.cli.parser import whole_number
from gaudi_spec.errors import GaudiSpecError, first_line, require
from gaudi_spec.gaudi import detect, software
from gaudi_spec.gaudi.statistics import cpu_fallbacks
from gaudi_spec.gaudi_options import GaudiOptions
from gaudi_spec.host.files import write_text
from gaudi_spec.host.memory import available_memory, physical_cores
from gaudi_spec.options import DEVICES, LoadOptions
from gaudi_spec.runners.checks import FailedCheck, recorded_failures

_PAIR = ("HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct")
_REQUIRED = {"torch": (2, 6), "transformers": (4, 55)}
_OPTIONAL = ("optimum-habana", "habana-torch-plugin", "neural-compressor-pt", "deepspeed", "accelerate", "peft")
# Only these reach the report: others may hold secrets.
_VARIABLES = re.compile(r"PT_HPU_\w+|HABANA_VISIBLE_\w+|QUANT_CONFIG|GAUDI_SPEC_(ISA|ANY_VERSION)")


class Finding(NamedTuple):
    topic: str
    text: str
    problem: bool = False

    def __str__(self) -> str:
        return f"{'PROBLEM' if self.problem else 'ok':8}{self.topic:22}{self.text}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", "-d", choices=DEVICES, default="auto", help="hpu insists on a Gaudi; cpu leaves it alone")
    add("--model_name_or_path", metavar="MODEL", help=f"the target to try on a Gaudi (default: {_PAIR[0]})")
    add("--assistant_model", metavar="MODEL", help=f"its assistant (default, for the default target: {_PAIR[1]})")
    add("--max_new_tokens", type=whole_number(2), default=64, metavar="N", help="in the trial (default: %(default)s)")
    add("--torch_compile", action="store_true", help="try torch.compile instead of HPU graphs")
    add("--report", metavar="FILE", help="where to write the report (default, on a Gaudi: gaudi-spec-report.txt)")


def run(args: argparse.Namespace) -> int:
    on_gaudi = args.device == "hpu" or (args.device == "auto" and detect.card_count() > 0)
    wants_trial = args.model_name_or_path or args.assistant_model or args.torch_compile
    require(on_gaudi or not wants_trial, "The doctor tries models only on a Gaudi. On a CPU, use gaudi-spec bench.")
    report = args.report or ("gaudi-spec-report.txt" if on_gaudi else None)
    if report:
        _check_report(Path(report))
    findings: list[Finding] = []
    for finding in _examine(args, on_gaudi):
        findings.append(finding._replace(text=_without_names(finding.text, args)))
        print(Finding(TOPIC, "in the report, for a projection") if finding.topic == TOPIC else finding, flush=True)
        if report:  # after each line, since the bridge can end the process without an exception
            write_text(Path(report), "".join(f"{line}\n" for line in findings))
    problems = sum(finding.problem for finding in findings)
    print(f"\n{problems or 'No'} problem{'' if problems == 1 else 's'}." + (f" Report: {report}" if report else ""))
    return int(problems > 0)


def _check_report(path: Path) -> None:
    """Only an earlier report is replaced."""
    if path.exists():
        opening = str(Finding("gaudi-spec", "")).encode()
        with path.open("rb") if path.is_file() else BytesIO(b"another kind") as file:
            ours = file.read(len(opening)) in (opening, b"")
        require(ours, f"{path} exists, and is not a report of the doctor's. Give --report another name.")


def _without_names(text: str, args: argparse.Namespace) -> str:
    """A report is meant to be posted, and the names of folders and of private models say whose machine it is."""
    if text.startswith("{"):  # the measurements, which are numbers
        return text
    names = {args.assistant_model: "the assistant", args.model_name_or_path: "the target"}
    for name in sorted(names.keys() - {None, "", "auto", "self", "mtp", *_PAIR}, key=len, reverse=True):
        for spelling in (os.path.abspath(name), name, f"models--{name.replace('/', '--')}"):
            text = re.sub(rf"(?<![\w.-]){re.escape(spelling)}(?![\w-])", names[name], text)
    text = re.sub(r'(?<=File ")[^"]*(/site-packages/|/dist-packages/|/(?=gaudi_spec/))', "", text)
    for folder in {os.getcwd(), str(Path.home())} - {os.sep}:  # these may hold spaces
        text = text.replace(folder, "/folder")
    return re.sub(r"(?<![\w:/.])/[^\s,\"']*/", ".../", text)


def _examine(args: argparse.Namespace, on_gaudi: bool) -> Iterator[Finding]:
    yield Finding("gaudi-spec", __version__)
    yield Finding("Python", f"{platform.python_version()} on {platform.platform()}")
    yield from _packages()
    yield Finding("CPU", f"{physical_cores()} usable cores, {available_memory() / 1e9:.1f} GB of memory available")
    if on_gaudi:  # before anything imports torch
        yield from _gaudi(args)
    else:
        yield Finding("Gaudi", "not examined" if detect.card_count() else "none found, so the CPU decodes")
    yield from _kernels(needed=not on_gaudi and os.name == "posix")
    for name in sorted(filter(_VARIABLES.fullmatch, os.environ)):
        yield Finding("Environment", f"{name}={'(a path)' if os.sep in os.environ[name] else os.environ[name]}")


def _packages() -> Iterator[Finding]:
    for name, oldest in _REQUIRED.items():
        version = software.installed(name)
        if version and tuple(map(int, software.release(version).split("."))) >= oldest:
            yield Finding(name, version)
        else:
            needed = ".".join(map(str, oldest))
            yield Finding(
                name, f"{version or 'missing'}; {needed} is needed. Run: pip install -r requirements.txt", True
            )
    yield from (Finding(name, version) for name in _OPTIONAL if (version := software.installed(name)))


def _kernels(needed: bool) -> Iterator[Finding]:
    try:
        from gaudi_spec.runners.native.build import find_compiler, load_library

        compiler = find_compiler()
        yield Finding("C compiler", " ".join(compiler.command))
        yield Finding("Instruction sets", ", ".join(compiler.instruction_sets))
        if needed:
            yield Finding("Native kernels", f"{load_library().instructions}: built, and passed their self-test")
    except GaudiSpecError as error:
        yield Finding("Native kernels", f"{error} Until then a CPU takes the slower torch runner.", needed)
    except Exception as error:  # a broken torch can raise anything as it is imported
        yield Finding("Native kernels", f"Cannot import them: {first_line(error)} Install torch again.", True)


def _gaudi(args: argparse.Namespace) -> Iterator[Finding]:
    cards = detect.hl_smi("module_id", "name", "driver_version", "memory.used", "memory.total")
    for module, name, driver, used, total in cards:
        yield Finding(f"Gaudi {module}", f"{name}, driver {driver}, {used} of {total} MiB in use")
    bridge = software.bridge_version()
    if bridge and (others := {software.release(card[2], 3) for card in cards} - {software.release(bridge, 3)}):
        remedy = "Use the container image of the driver's release, which scripts/cloud/instance.sh chooses."
        yield Finding("Driver", f"{min(others)} does not match the software, {bridge}. {remedy}", True)
    if problem := detect.hpu_problem():
        yield Finding("Gaudi", problem, True)
        return
    yield from (Finding("Release", caution) for caution in software.cautions())
    modes = "Intel's torch: HPU graphs or" if software.has_lazy_mode() else "upstream's torch: no HPU graphs, so always"
    yield Finding("Image", f"{modes} torch.compile")
    reason = software.why_not_optimum()
    yield Finding("Model classes", f"transformers' own, since {reason}" if reason else "optimum-habana's, where right")
    yield from _trial(args)


def _trial(args: argparse.Namespace) -> Iterator[Finding]:
    model = args.model_name_or_path or _PAIR[0]
    assistant = args.assistant_model or (None if args.model_name_or_path else _PAIR[1])
    yield Finding("Trial", f"{model} with {assistant or 'prompt lookup'}; compiling takes some minutes")
    with recorded_failures() as failures:
        for finding in _race(model, assistant, args):
            yield from _self_checks(failures)
            yield finding
        yield from _self_checks(failures)


def _self_checks(failures: list[FailedCheck]) -> Iterator[Finding]:
    while failures:
        yield Finding("Self-check", f"{failures.pop(0)} Please file this report.", True)


def _race(model: str, assistant: str | None, args: argparse.Namespace) -> Iterator[Finding]:
    try:
        gaudi = GaudiOptions(use_hpu_graphs=not args.torch_compile)
        options = LoadOptions(device="hpu", bf16=True, torch_compile=args.torch_compile, gaudi=gaudi)
        detect.prepare_environment(options)
        from gaudi_spec.bench.trial import trial

        yield from map(Finding._make, trial(model, assistant, options, args.max_new_tokens))
        yield _cpu_fallbacks()
    except GaudiSpecError as error:
        yield Finding("Trial", str(error), True)
    except Exception:  # the very thing that a report is for
        yield Finding("Trial", f"crashed. Please file this report.\n{traceback.format_exc()}", True)


def _cpu_fallbacks() -> Finding:
    """Each one stalls the card, and changes no answer."""
    topic, counts = "CPU fall-backs", cpu_fallbacks()
    if not counts:
        return Finding(topic, "this bridge does not count them" if counts is None else "0")
    listed = ", ".join(f"{name} {count}" for name, count in sorted(counts.items(), key=lambda item: -item[1]))
    return Finding(topic, f"{sum(counts.values())} ({listed}). Please file this report.", True)
