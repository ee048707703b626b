"""What `serve` and `demo` share: a model that stays loaded behind a socket."""

from __future__ import annotations

import argparse
import logging
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from gaudi_spec import loading
from gaudi_spec.cli import flags, notes, upstream
from gaudi_spec.cli.parser import whole_number
from gaudi_spec.errors import require

if TYPE_CHECKING:
    from gaudi_spec.engine import Engine

logger = logging.getLogger(__name__)


def add_address_arguments(group: argparse._ArgumentGroup, port: int) -> None:
    add = group.add_argument
    add("--host", default="127.0.0.1", metavar="ADDRESS", help="default: %(default)s, so only this machine connects")
    add(
        "--port", type=whole_number(0, 65535), default=port, metavar="N", help="default: %(default)s; 0 is any free one"
    )


def add_gaudi_arguments(parser: argparse.ArgumentParser) -> None:
    upstream.add_gaudi_arguments(parser, skip=("profiling", "Gaudi: for --runner stock"))


def prepare(args: argparse.Namespace) -> loading.Prepared:
    prepared = loading.prepare(args.model_name_or_path, args.assistant_model, flags.load_options(args))
    require(
        prepared.runner != "stock",
        f"The stock runner was chosen, {prepared.selection.reason}, and it decodes only whole batches without drafts. "
        "Choose another runner or model, or use `gaudi-spec generate`.",
    )
    return prepared


@contextmanager
def loaded(args: argparse.Namespace) -> Iterator[Engine]:
    """On rank 0, or without a launcher."""
    prepared = prepare(args)
    options = prepared.options
    for message in notes.unneeded_options(options, args.assistant_model, options.device, prepared.runner):
        logger.info("%s", message)
    with prepared.load() as engine:  # closing it also ends the other ranks
        yield engine


def follow(args: argparse.Namespace) -> int:
    """On the other ranks: execute rank 0's steps until it is done."""
    engine = prepare(args).load()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # rank 0 needs the others while it drains
    engine.follow()
    return 0
