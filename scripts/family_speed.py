"""The native runner's speed on today's families, at int8, with random weights in their published shapes.

python scripts/family_speed.py [--llama_bench PATH] [--threads N] [--layers N] [--cpu_time] [FAMILY ...]

A read loop, a plain step and a window of six take turns, and so do the same steps of a Llama that reads as many bytes.
With llama.cpp's llama-bench, its plain steps on the first four's shapes in Q8_0 take turns with ours. That needs the
`gguf` package, and room in the temporary folder for the largest model, 6 GB.
"""

import argparse
import gc
import random
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from types import SimpleNamespace
from typing import Any

import psutil
import torch
import transformers

from gaudi_spec.host.memory import physical_cores
from gaudi_spec.options import LoadOptions
from gaudi_spec.runners.base import Runner, Window
from gaudi_spec.runners.native.backend import NativeBackend
from gaudi_spec.runners.native.bandwidth import fastest_reader

CONTEXT, WINDOW, CAPACITY, PEER_TOKENS, PEER_TURNS = 128, 6, 1024, 32, 3
_INT8_BYTES = 1.035  # for each weight
_NGRAM_ROWS = 50_000  # for each head


def sizes_of(layers: int, hidden: int, intermediate: int, heads: int, kv_heads: int, **rest: Any) -> dict[str, Any]:
    names = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
    return dict(zip(names, (layers, hidden, intermediate, heads, kv_heads), strict=True)) | rest


def qwen3_5(layers: int = 24) -> Any:
    sizes = sizes_of(layers, 1024, 3584, 8, 2, linear_num_value_heads=16, tie_word_embeddings=True)
    return transformers.AutoConfig.for_model("qwen3_5_text", **sizes)


def gemma4(layers: int = 35) -> Any:
    kinds = ["full_attention" if index % 5 == 4 else "sliding_attention" for index in range(layers)]
    sizes = sizes_of(layers, 1536, 6144, 8, 1, layer_types=kinds, num_kv_shared_layers=layers * 4 // 7 // 5 * 5)
    return transformers.AutoConfig.for_model(
        "gemma4_text", use_double_wide_mlp=True, final_logit_softcapping=30.0, **sizes
    )


def lfm2(layers: int = 16) -> Any:
    sizes = sizes_of(layers, 2048, 12288, 32, 8, full_attn_idxs=[2, 5, 8, 10, 12, 14])
    return transformers.AutoConfig.for_model("lfm2", **sizes)


def qwen3_moe(layers: int = 8) -> Any:
    """Eight of its 48 layers, so that it fits."""
    return transformers.AutoConfig.for_model("qwen3_moe", **sizes_of(layers, 2048, 6144, 32, 4, head_dim=128))


def qwen4(layers: int = 8) -> Any:
    """transformers' default sizes. The vocabulary is cut as the 40 layers are, to keep their proportion."""
    return transformers.AutoConfig.for_model("qwen4_text", num_hidden_layers=layers, vocab_size=248320 * layers // 40)


def qwen4_moe(layers: int = 8) -> Any:
    """Cut likewise, with a quarter of the 512 experts to choose ten from, and a short table of n-grams."""
    sizes = {"num_hidden_layers": layers, "vocab_size": 248320 * layers // 40, "num_experts": 128}
    ngrams = {"ple_layer_ids": [2], "ngram_vocab_size_base": _NGRAM_ROWS, "eos_token_id": 0}
    return transformers.AutoConfig.for_model("qwen4_moe_text", **sizes, **ngrams)


def nemotron_h(layers: int = 10) -> Any:
    """The first of its 52 layers, and as much of the vocabulary."""
    pattern = ("M-M-M-M*-M-" * 4 + "M-M-M-M-")[:layers]
    kinds = [{"M": "linear_attention", "-": "mlp", "*": "full_attention"}[letter] for letter in pattern]
    return transformers.AutoConfig.for_model("nemotron_h", layer_types=kinds, vocab_size=131072 * layers // 52)


def granite4(layers: int = 32) -> Any:
    kinds = ["full_attention" if index in (10, 13, 17, 27) else "linear_attention" for index in range(layers)]
    sizes = sizes_of(layers, 768, 2048, 12, 4, shared_intermediate_size=2048, num_local_experts=0, vocab_size=100352)
    mamba = {"mamba_n_heads": 48, "mamba_d_state": 128, "layer_types": kinds}
    return transformers.AutoConfig.for_model("granitemoehybrid", tie_word_embeddings=True, **sizes, **mamba)


def granite4_moe(layers: int = 10) -> Any:
    """The first of its 40 layers, and as much of the vocabulary."""
    kinds = ["full_attention" if index % 10 == 5 else "linear_attention" for index in range(layers)]
    sizes = sizes_of(layers, 1536, 512, 12, 4, vocab_size=100352 * layers // 40, tie_word_embeddings=True)
    experts = {"num_local_experts": 64, "num_experts_per_tok": 6, "shared_intermediate_size": 1024}
    mamba = {"mamba_n_heads": 48, "mamba_d_state": 128, "layer_types": kinds}
    return transformers.AutoConfig.for_model("granitemoehybrid", **sizes, **experts, **mamba)


FAMILIES: dict[str, Callable[..., Any]] = {
    "qwen3.5-0.8b": qwen3_5,
    "gemma4-e2b": gemma4,
    "lfm2-1.2b": lfm2,
    "qwen3-30b-a3b": qwen3_moe,
    "qwen4": qwen4,
    "qwen4-moe": qwen4_moe,
    "nemotron-h-8b": nemotron_h,
    "granite-4.0-h-350m": granite4,
    "granite-4.0-h-tiny": granite4_moe,
}
_IN_GGUF = [*FAMILIES][:4]  # those that peers/random_gguf.py can write


def llama_like(config: Any, step_bytes: int) -> Any:
    """As deep and as wide, with the same vocabulary, and an MLP that makes up the bytes."""
    layers, hidden, vocabulary = config.num_hidden_layers, config.hidden_size, config.vocab_size
    columns = (step_bytes / _INT8_BYTES / hidden - vocabulary) / layers - 2.5 * hidden
    sizes = sizes_of(layers, hidden, round(columns / 3 / 32) * 32, hidden // 128, hidden // 512, vocab_size=vocabulary)
    return transformers.AutoConfig.for_model(
        "llama", max_position_embeddings=CAPACITY, tie_word_embeddings=True, **sizes
    )


def tensor_shapes(config: Any) -> dict[str, tuple[int, ...]]:
    """From another process: the native runner never imports a model's code, so that must not count as its memory."""
    with ProcessPoolExecutor(1) as child:
        return child.submit(_tensor_shapes, config).result()


def _tensor_shapes(config: Any) -> dict[str, tuple[int, ...]]:
    with torch.device("meta"):
        tensors = transformers.AutoModelForCausalLM.from_config(config).state_dict()
    tied = {"lm_head.weight"} if config.tie_word_embeddings else set()
    return {name: tuple(tensor.shape) for name, tensor in tensors.items() if name not in tied}


def random_weights(shapes: dict[str, tuple[int, ...]]) -> dict[str, torch.Tensor]:
    """The matrices are overlapping views of a few random numbers, which cost nothing until they are packed."""
    pool, weights = (0.02 * torch.randn(1 << 22)).bfloat16(), {}
    for index, (name, shape) in enumerate(shapes.items()):
        strides = (101, 3, 1)[-len(shape) :]
        weights[name] = pool.as_strided(shape, strides, 997 * index) if len(shape) > 1 else torch.ones(shape)
        if "ple_embedding" in name and len(shape) == 1:  # how n-grams are hashed
            weights[name] = torch.randint(1, _NGRAM_ROWS, shape)
    return weights


def random_runner(config: Any, threads: int) -> Runner:
    model = SimpleNamespace(config=config, state_dict=lambda: random_weights(tensor_shapes(config)))
    runner = NativeBackend().from_model(model, LoadOptions(threads=threads), "int8")
    runner.reserve(1, CAPACITY)
    return runner


class Text:
    """Random tokens, so that each goes to experts of its own. Half of a window's drafts are kept."""

    def __init__(self, runner: Runner, clock: Callable[[], float]) -> None:
        self._runner, self._clock, self._dice, self._end = runner, clock, random.Random(0), 0
        self.restart()

    def restart(self) -> None:
        self._end = self._runner.reusable(0, CONTEXT)
        if self._end:
            self._runner.copy_prefix(0, 0, self._end)
        while self._end < CONTEXT:
            self._read(64, 0, checkpoint=True)

    def seconds(self, width: int) -> float:
        """The second of two such steps, since a step also finishes the work on the drafts of the one before."""
        if self._end + 2 * width > CAPACITY:
            self.restart()
        self._read(width, width, drafts=width - 1)
        return self._read(width, width, drafts=width - 1)

    def plain_speed(self) -> float:
        self.restart()
        return PEER_TOKENS / sum(self._read(1, 1) for _ in range(PEER_TOKENS))

    def _read(self, width: int, wanted: int, **rest: Any) -> float:
        window = Window(0, self._end, self._dice.choices(range(self._runner.vocab_size), k=width), wanted, **rest)
        began = self._clock()
        self._runner.step([window])
        self._end = window.end - window.drafts // 2
        return self._clock() - began


def measure(name: str, options: argparse.Namespace) -> None:
    config = FAMILIES[name](*filter(None, [options.layers]))
    clock = time.thread_time if options.cpu_time else time.perf_counter
    runner = random_runner(config, options.threads)
    text = Text(runner, clock)
    weights, cache = runner.weight_bytes, runner.cache_bytes(1, CAPACITY)
    rest = psutil.Process().memory_info().rss - weights
    print(f"{name} ({runner.description}, {config.num_hidden_layers} layers)")
    print(f"  resident: {weights / 1e9:.2f} GB of weights and {rest / 1e9:.2f} more; a full cache is {cache / 1e9:.2f}")

    llama = random_runner(llama_like(config, runner.step_bytes), options.threads)
    texts, read = (text, Text(llama, clock)), fastest_reader(options.threads, clock)
    turns = [(read(), *(one.seconds(width) for one in texts for width in (1, WINDOW))) for _ in range(options.turns)]
    bandwidth, plain, wide, llama_plain, llama_wide = torch.tensor(turns).T
    print(f"  read loop: {bandwidth.median() / 1e9:.1f} GB/s")
    for label, model, one, six in (("it", runner, plain, wide), ("a Llama", llama, llama_plain, llama_wide)):
        print(
            f"  {label}: a plain step reads {model.step_bytes / 1e9:.2f} GB in {one.median() * 1e3:.1f} ms, "
            f"{(model.step_bytes / one / bandwidth).median():.0%} of the bandwidth; "
            f"a window of {WINDOW} takes {(six / one).median():.2f} times as long"
        )
    print(f"  its window's cost over the Llama's: {(wide / plain / (llama_wide / llama_plain)).median():.2f}")
    llama.close()
    if options.llama_bench and name in _IN_GGUF:
        race_llama_cpp(config, text, options)


def race_llama_cpp(config: Any, text: Text, options: argparse.Namespace) -> None:
    from peers.random_gguf import plain_speed, write_gguf

    with tempfile.TemporaryDirectory() as folder:
        write_gguf(file := Path(folder) / "random.gguf", config, tensor_shapes(config))
        settings = (options.llama_bench, file, options.threads, CONTEXT, PEER_TOKENS)
        turns = [(text.plain_speed(), plain_speed(*settings)) for _ in range(PEER_TURNS)]
    ours, theirs = map(median, zip(*turns, strict=True))
    print(f"  plain tokens a second: {ours:.1f}, and llama.cpp {theirs:.1f}: {median(a / b for a, b in turns):.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help=", ".join(FAMILIES))
    parser.add_argument("--llama_bench", type=Path, help="llama.cpp's program of that name")
    parser.add_argument("--threads", type=int, default=physical_cores())
    parser.add_argument("--layers", type=int, help="fewer than the models have, for a quick look")
    parser.add_argument("--turns", type=int, default=15)
    parser.add_argument("--cpu_time", action="store_true", help="for a busy machine: one thread, and its own time")
    options = parser.parse_args()
    if unknown := set(options.families) - set(FAMILIES):
        parser.error(f"there is no {', '.join(unknown)}. Choose from {', '.join(FAMILIES)}.")
    if options.llama_bench and (options.cpu_time or not options.llama_bench.is_file()):
        parser.error("--llama_bench takes the path of the program, and cannot go with --cpu_time.")
    options.threads = 1 if options.cpu_time else options.threads
    for name in options.families or FAMILIES:
        measure(name, options)
        gc.collect()


if __name__ == "__main__":
    main()
