"""generations.settings.json, and the rule of --resume: a run goes on exactly when its answers would be the same."""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gaudi_spec.decoding.settings import SAMPLING, Settings
from gaudi_spec.errors import InputError, require
from gaudi_spec.host.files import file_sha256, user_path, write_text
from gaudi_spec.host.progress import progress_bar
from gaudi_spec.jobs.job import Job
from gaudi_spec.options import LoadOptions
from gaudi_spec.workloads.rules import Rules

if TYPE_CHECKING:
    from gaudi_spec.models.checkpoint import Checkpoint

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2
START_OVER = "To start over, choose another --output_dir or --output_file."

# Settings that bear on the speed alone. Any other, a new one included, is taken to bear on the answers.
_SPEED = {"batch_size", "threads", "warmup", "n_iterations", "use_hpu_graphs", "limit_hpu_graphs"}
_SPEED |= {"profiling_steps", "profiling_warmup_steps", "profiling_record_shapes", "profile_whole_sequences"}
_DRAFTING = {"assistant_model", "assistant_quantize", "num_assistant_tokens", "prompt_lookup", "past_answers"}
_DRAFTING |= {"tree_size"}
_SAMPLING = {"do_sample", "temperature", "top_p", "min_p", "seed", "acceptance"}
# What a model's folder holds that loading reads. Notes, results and a trainer's state may change.
_MODEL_FILES = (
    *("*.safetensors", "*model*.bin", "*.gguf", "*.index.json", "openvino_model.xml", "*config*.json", "*.py"),
    *("*token*.json", "*.model", "*.tiktoken", "vocab.*", "merges.txt", "chat_template.*"),
)
_TRAINERS_FILES = ("training_args.bin", "optimizer.bin", "scheduler.bin")
_DAYS_SEARCHED = 3650


@dataclass(frozen=True)
class Recipe:
    """All that a run's answers depend on."""

    settings: Mapping[str, Any]
    # For each setting that names local files, their SHA-256 by name. These stand for it, so a folder may move.
    files: Mapping[str, Mapping[str, str]]
    rules: Rules = Rules.CURRENT
    began: datetime | None = None  # what a chat template takes for the present; version 1 did not record it
    default_length: bool = False

    def write(self, path: Path) -> None:
        document = {"format_version": FORMAT_VERSION, **vars(self), "began": self.began and self.began.isoformat()}
        write_text(path, json.dumps(document, indent=4) + "\n")

    @classmethod
    def read(cls, path: Path) -> Recipe:
        try:
            document = json.loads(path.read_bytes())
            version = document["format_version"]
            files = {name: dict(digests) for name, digests in document.get("files", {}).items()}
            settings = dict(document["settings"])
            if version == FORMAT_VERSION:
                began = None if document["began"] is None else datetime.fromisoformat(document["began"])
                recipe = cls(settings, files, Rules(document["rules"]), began, bool(document["default_length"]))
            elif "files" in document:
                recipe = cls(settings, files, Rules.LAYOUTS)
            else:
                recipe = cls({"parse_special_tokens": True} | settings, files, Rules.ONE_FIELD)
            complete = _complete(recipe.settings)
            Settings(**{name: complete[name] for name in ("max_new_tokens", "ignore_eos", "do_sample", *SAMPLING)})
        except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise InputError(f"Cannot resume: {path} is missing or damaged. {START_OVER}") from None
        require(version in (1, FORMAT_VERSION), f"Cannot resume: {path} has format version {version!r}. {START_OVER}")
        return recipe

    @property
    def lacks_instruction_set(self) -> bool:
        """Whether only decoding can show that this machine gives the run's answers."""
        settings = _complete(self.settings)
        repeatable = settings.get("runner") == "native" and _without_effect(settings) >= _DRAFTING
        return repeatable and "instruction_set" not in settings

    def check_continues(self, earlier: Recipe) -> None:
        changes = "; ".join(_changes(earlier, self))
        require(not changes, f"Cannot resume, as the answers would differ: {changes}. Undo that. {START_OVER}")
        require(
            earlier.rules == Rules.CURRENT or not all(map(self.settings.get, ("stop", "min_new_tokens"))),
            "Cannot resume: the run's release let --stop end an answer before --min_new_tokens, and this one does not. "
            f"Finish it with gaudi-spec 0.1.0. {START_OVER}",
        )
        for name in self.files.keys() - earlier.files.keys():
            logger.warning("The run has no record of the files in %s, so they are trusted.", self.settings[name])


@contextmanager
def kernels_of(earlier: Recipe | None) -> Iterator[None]:
    """Have the native runner sum as the run did, with its kernels if this CPU has them and the user names no others."""
    from gaudi_spec.runners.native.bits import unsplit_attention
    from gaudi_spec.runners.native.build import find_compiler

    name = earlier and earlier.settings.get("instruction_set")
    chosen = name and not os.environ.get("GAUDI_SPEC_ISA") and name in find_compiler().instruction_sets
    if chosen:
        os.environ["GAUDI_SPEC_ISA"] = str(name)
    try:
        with unsplit_attention() if earlier and "attention_split" not in earlier.settings else nullcontext():
            yield
    finally:
        if chosen:
            del os.environ["GAUDI_SPEC_ISA"]


def date_in(outputs: Iterable[str], template: str) -> datetime | None:
    """The latest day that a chat template has written into one of these texts, for a run that did not record it."""
    from gaudi_spec.chat.template import DATE_CALL

    forms = [call[2] for call in DATE_CALL.finditer(template)]
    texts, now = list(islice(outputs, 20)) if forms else [], datetime.now()
    days = (now - timedelta(days=back) for back in range(_DAYS_SEARCHED if texts else 0))
    return next((day for day in days if any(day.strftime(form) in text for form in forms for text in texts)), None)


def make_recipe(job: Job, settings: Mapping[str, Any], target: Checkpoint, began: datetime | None) -> Recipe:
    from gaudi_spec.runners.native import bits

    options = job.options
    own = target.weight_files if target.gguf else (target.path,)
    paths = {} if target.from_hub else {"model_name_or_path": own}  # a Hub model's commit is a setting
    if target.adapter:  # which may have been given as the model
        settings = {**settings, "peft_model": target.adapter.name}
        paths["peft_model"] = (target.adapter.path,)
    if settings["runner"] == "native" and (options.quantize == "int4" or target.quantized):
        settings = {**settings, "rounding": bits.ROUNDING}
    if settings["runner"] == "native" and bits.attention_split:
        settings = {**settings, "attention_split": bits.attention_split}
    if options.chat_template:
        paths["chat_template"] = (user_path(options.chat_template),)
    if options.gaudi.quant_config:
        paths["quant_config"] = (user_path(options.gaudi.quant_config),)
    files = {name: _digests(*places) for name, places in paths.items()}
    return Recipe(settings, files, job.rules, began, job.default_length)


def _digests(path: Path, *more: Path) -> dict[str, str]:
    """Of files, or of a model's files in a folder. Every byte is read, since tuning may change a single tensor."""
    patterns = [*_MODEL_FILES, *["*.bin"] * any(path.glob("*.bin.index.json"))]  # an index may name its shards freely
    files = sorted({file for pattern in patterns for file in path.glob(pattern)}) if path.is_dir() else [path]
    files = [file for file in (*files, *more) if file.is_file() and file.name not in _TRAINERS_FILES]
    size = sum(file.stat().st_size for file in files)
    stopped = False

    def advance(count: int) -> None:
        if stopped:
            raise InterruptedError
        bar.update(count)

    bar = progress_bar(description="Fingerprinting the model", total=size, unit="B", unit_scale=True)
    with bar, ThreadPoolExecutor() as pool:
        try:
            return dict(pool.map(lambda file: (file.name, file_sha256(file, advance)), files))
        finally:
            stopped = True  # or Ctrl-C would wait for every file


def _changes(earlier: Recipe, current: Recipe) -> Iterator[str]:
    before, now = _complete(earlier.settings), _complete(current.settings)
    hashed = earlier.files.keys() & current.files.keys()
    for name in sorted(hashed):
        old, new = earlier.files[name], current.files[name]
        if changed := sorted(file for file in {*old, *new} if old.get(file) != new.get(file)):
            yield f"{now[name]} has another {', '.join(changed[:3])}{' and more' if changed[3:] else ''}"
    free = hashed | (_without_effect(before) & _without_effect(now))
    for name in before | now:
        if name in free or before.get(name) == now.get(name):
            continue
        if name == "max_new_tokens" and now[name] > before[name] and now["num_beams"] == 1:
            continue  # the answers that were cut are decoded again
        if name == "prompts_sha256":
            yield "the prompts are not the same"
        elif name == "instruction_set":
            if name in before and name in now:
                way_on = "unset GAUDI_SPEC_ISA, on a CPU that has them"
                yield f"it ran on the {before[name]} kernels and would now run on {now[name]} ({way_on})"
        elif name == "rounding":
            if all(before.get(other) == now[other] for other in ("quantize", "runner")):
                yield "the release was another, which rounded the weights differently"
        elif name == "attention_split":
            if before.get("runner") == now["runner"]:
                yield "the release was another, which summed attention in another order"
        elif name == "runner":  # which may have been chosen without a flag
            yield f"it ran as with --runner {before[name]}, and would now run on {now[name]}"
        else:
            yield f"{name} was {json.dumps(before.get(name))} and is now {json.dumps(now.get(name))}"


def _complete(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A setting that a run does not record was added since. Its default is what the program did without it."""
    defaults = Job("", None, LoadOptions(), Settings()).record()
    complete: dict[str, Any] = json.loads(json.dumps(defaults | dict(settings)))  # tuples become lists
    return complete | ({"peft_model": None} if complete["peft_model"] == "none" else {})


def _without_effect(settings: Mapping[str, Any]) -> set[str]:
    greedy = Settings(do_sample=settings["do_sample"], temperature=settings["temperature"]).greedy
    if greedy and "for_lines" not in settings:  # a line may sample although the flags do not
        return _SPEED | _DRAFTING | _SAMPLING | (set() if settings["penalty_alpha"] else {"top_k"})
    return _SPEED | (_DRAFTING if settings["acceptance"] == "coupled" else set())
