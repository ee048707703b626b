"""`gaudi-spec bench` with other engines as further contenders, each in a process of its own.

    scripts/peers/setup.sh FOLDER TARGET ASSISTANT
    python scripts/peers/compare.py --peers_dir FOLDER --peers PEER... BENCH_FLAGS...

A peer is an engine and a setting:

    llama.cpp:plain       llama.cpp:lookup    llama.cpp:DRAFTS    llama.cpp:DRAFTS:LEAST_CONFIDENCE
    genai:plain           genai:lookup        genai:DRAFTS
    transformers:plain:DTYPE                  transformers:assisted:DTYPE

Another build of llama-server, such as ik_llama.cpp's, gets a name and then takes the settings of llama.cpp:

    --llama_server ik=PATH/build/bin/llama-server --peers ik:plain ik:3 llama.cpp:3

It needs only the GGUF files in FOLDER: target-int8.gguf (or -int4, -bf16) and assistant-int8.gguf.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from gaudi_spec.cli import bench
from gaudi_spec.cli.parser import Parser
from gaudi_spec.errors import GaudiSpecError, require
from gaudi_spec.host.files import user_path
from gaudi_spec.host.memory import physical_cores

_SERVER_SETTINGS = r"plain|lookup|\d+(:0\.\d+)?"
_SETTINGS = {"genai": r"plain|lookup|\d+", "transformers": r"(plain|assisted):(float32|bfloat16)"}
_LETTERS = list(range(40, 72))  # ASCII in most vocabularies. ik_llama.cpp fails if its answer is not whole UTF-8
_NOT_FOR_PEERS = ("batch_size", "do_sample", "ignore_eos", "min_new_tokens", "peft_model", "repetition_penalty", "stop")


def named_server(word: str) -> tuple[str, Path]:
    name, _, path = word.partition("=")
    if not (path and re.fullmatch(r"[\w.-]+", name)) or name in _SETTINGS:
        raise argparse.ArgumentTypeError(f"give a new name and a path, as in ik=build/bin/llama-server, not {word!r}")
    return name, user_path(path)


def worker_command(peer: str, args: argparse.Namespace) -> list[str]:
    engine, _, setting = peer.partition(":")
    servers = {"llama.cpp": args.peers_dir / "llama/build/bin/llama-server"} | dict(args.llama_server)
    known = dict.fromkeys(servers, _SERVER_SETTINGS) | _SETTINGS
    require(engine in known and re.fullmatch(known[engine], setting), f"There is no peer {peer}. See --help.")
    python, target, assistant, server = sys.executable, args.model_name_or_path, args.assistant_model, []
    if engine != "transformers":
        width, suffix = args.peer_width or args.quantize, ".gguf" if engine in servers else ""
        target = args.peers_dir.absolute() / f"target-{'bf16' if width == 'none' else width}{suffix}"
        assistant = args.peers_dir.absolute() / f"assistant-int8{suffix}"
        for model in (target, assistant) if setting[0].isdigit() else (target,):
            require(model.exists(), f"{peer} needs {model}. Run scripts/peers/setup.sh, or choose another --quantize.")
    if engine == "genai":
        python = args.peers_dir / "venv/bin/python"
    elif engine in servers:
        program = servers[engine].absolute()
        require(shutil.which(program), f"{program} is not a program. Give --llama_server {engine}=PATH.")
        engine, server = "llama-server", [program]
    worker, threads = Path(__file__).with_name("worker.py"), args.threads or physical_cores()
    return [str(word) for word in (python, worker, engine, setting, target, assistant, threads, *server)]


def start(peer: str, command: list[str], workers: ExitStack) -> Any:
    from gaudi_spec import Statistics
    from gaudi_spec.bench.race import Contender
    from gaudi_spec.bench.timing import Run

    worker = workers.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))

    def ask(**question: Any) -> dict[str, Any]:
        print(json.dumps(question), file=worker.stdin, flush=True)
        if not (line := worker.stdout.readline()):
            raise GaudiSpecError(f"{peer} has stopped. Its own message is above.")
        return json.loads(line)

    def decode(requests: Sequence[Any]) -> Run:
        (request,) = requests
        answer = ask(ids=request.prompt_ids, limit=request.settings.max_new_tokens)
        statistics = Statistics(requests=1, **answer["counts"])
        return Run([answer["ids"]], answer["first"], answer["rest"], statistics.tokens - 1, statistics)

    ask(ids=_LETTERS, limit=8)  # loads it and warms it up
    return Contender(peer, decode, lambda: ask(ids=_LETTERS[:2], limit=4))


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    bench.add_arguments(parser)
    add = parser.add_argument_group("peers").add_argument
    add("--peers", nargs="+", required=True, metavar="PEER")
    add("--peers_dir", type=Path, default=Path("peers"), metavar="FOLDER", help="where setup.sh put them")
    add("--llama_server", type=named_server, action="append", default=[], metavar="NAME=PATH", help="another build")
    add("--peer_width", choices=("int8", "int4"), help="the peers' weights, if --model is an export")
    args = parser.parse_args(argv)
    if not args.assistant_model:
        parser.error("the comparison needs --assistant_model")
    for name in _NOT_FOR_PEERS:
        if getattr(args, name) != parser.get_default(name):
            parser.error(f"the peers decode plainly greedy text, one prompt at a time, so --{name} cannot be used")
    try:
        commands = {peer: worker_command(peer, args) for peer in args.peers}
        with ExitStack() as workers:
            return bench.run(args, lambda: [start(peer, command, workers) for peer, command in commands.items()])
    except GaudiSpecError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    sys.exit(main())
