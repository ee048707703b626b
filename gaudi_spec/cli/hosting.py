"""What `serve`, `demo` and `bench` share: a model that stays loaded."""

from __future__ import annotations

import argparse
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, cast

from gaudi_spec.cli import flags, upstream
from gaudi_spec.cli.parser import whole_number
from gaudi_spec.errors import require
from gaudi_spec.gaudi.quant_config import measuring
from gaudi_spec.jobs import notes
from gaudi_spec.loading import prepare as loading
from gaudi_spec.loading.candidates import Demand

if TYPE_CHECKING:
    from gaudi_spec.engine.base import BaseEngine
    from gaudi_spec.engine.engine import Engine


def add_address_arguments(group: argparse._ArgumentGroup, port: int) -> None:
    add = group.add_argument
    add("--host", default="127.0.0.1", metavar="ADDRESS", help="default: %(default)s, so only this machine connects")
    add(
        "--port", type=whole_number(0, 65535), default=port, metavar="N", help="default: %(default)s; 0 is any free one"
    )


def add_gaudi_arguments(parser: argparse.ArgumentParser) -> None:
    upstream.add_gaudi_arguments(parser, skip=("profiling", "Gaudi: for --runner stock"))
    upstream.add_unnecessary_argument(parser, "use_kv_cache")  # it is in most commands that people copy


def prepare(args: argparse.Namespace, assistant: str | None, lookup: bool | None = None) -> loading.Prepared:
    """For a race, which needs a runner that drafts."""
    demand = Demand(lookup=lookup, without_drafts="A race needs them. Choose another runner or model.")
    return _prepare(args, assistant, demand)


def _prepare(args: argparse.Namespace, assistant: str | None, demand: Demand) -> loading.Prepared:
    upstream.note_unnecessary(args)
    options = flags.load_options(args)
    prepared = loading.prepare(args.model_name_or_path, assistant, options, demand)
    require(
        not measuring(options.gaudi), "QUANT_CONFIG asks for FP8 measurements. Take them with `gaudi-spec generate`."
    )
    return prepared


def load(prepared: loading.Prepared) -> Engine:
    return cast("Engine", prepared.load())  # `prepare` has ruled out the stock engine


@contextmanager
def loaded(args: argparse.Namespace) -> Iterator[tuple[BaseEngine, loading.Prepared]]:
    """On rank 0, or without a launcher."""
    lookup = getattr(args, "prompt_lookup", None) is not False  # also without an assistant
    prepared = _prepare(args, args.assistant_model, Demand(lookup=lookup))
    notes.log_unneeded(prepared, args.assistant_model, flags.decoding_settings(args), notes.ANY_SAMPLING)
    with prepared.load() as engine:  # closing it also ends the other ranks
        yield engine, prepared


def follow(args: argparse.Namespace) -> int:
    """On the other ranks: execute rank 0's steps until it is done."""
    engine = _prepare(args, args.assistant_model, Demand()).load_follower()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # rank 0 needs the others while it drains
    engine.follow()
    return 0
