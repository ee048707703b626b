"""Downloads from the Hugging Face Hub, with its failures put plainly."""

import errno
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors as hub_errors

from gaudi_spec.errors import GaudiSpecError, InputError
from gaudi_spec.host.progress import HiddenBar

_log = logging.getLogger(__name__)

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja", "*.py", "openvino_model.xml"]
_CONFIGS = ("config.json", "adapter_config.json")


def fetch_description(name: str, revision: str | None, token: str | None) -> Path:
    """Download a model's config and tokenizer, but no weights. Returns the snapshot's folder.

    If the Hub fails in any way, a cached snapshot serves, even one of transformers' that lacks some of those files.
    """
    with _plain_errors(name, revision):
        cached = _cached_snapshot(name, revision)  # now, as a download that fails may have moved the branch
        try:
            folder = huggingface_hub.snapshot_download(
                name,
                revision=_commit(name, revision, token) or revision,
                token=token,
                allow_patterns=_SMALL_FILES,
                ignore_patterns=["[!a]*/*"],  # the subfolders, but for additional_chat_templates
                # huggingface_hub 2.8 never closes these bars, so every later line of the log would redraw them.
                tqdm_class=HiddenBar,  # type: ignore[arg-type]
            )
        except Exception as error:
            if cached is None:
                raise
            if not huggingface_hub.constants.HF_HUB_OFFLINE:
                _log.warning("The Hub did not give %s (%s), so the cached copy is used.", name, type(error).__name__)
            return cached
    return Path(folder)


def _cached_snapshot(name: str, revision: str | None) -> Path | None:
    files = (huggingface_hub.try_to_load_from_cache(name, file, revision=revision) for file in _CONFIGS)
    if config := next((file for file in files if isinstance(file, str)), None):
        return Path(config).parent
    repository = Path(huggingface_hub.constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
    branch = repository / "refs" / (revision or "main")
    snapshot = repository / "snapshots" / (branch.read_text().strip() if branch.is_file() else revision or "main")
    return snapshot if any(snapshot.rglob("*.gguf")) else None  # such a model needs no config


def _commit(name: str, revision: str | None, token: str | None) -> str | None:
    """The commit that the model's config comes from, if it has one.

    Left to find that itself, `snapshot_download` has no time-out, lists a gated model's files before it finds that they
    are closed, and believes a mirror's index, which can be older or newer than its files.
    """
    if huggingface_hub.constants.HF_HUB_OFFLINE:
        raise hub_errors.OfflineModeIsEnabled
    with suppress(hub_errors.EntryNotFoundError):
        url = huggingface_hub.hf_hub_url(name, _CONFIGS[0], revision=revision)
        huggingface_hub.get_hf_file_metadata(url, token=token, timeout=huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT)
        return Path(huggingface_hub.hf_hub_download(name, _CONFIGS[0], revision=revision, token=token)).parent.name
    return None


def list_files(name: str, snapshot: Path, token: str | None) -> list[str]:
    """Those of the snapshot's commit. If the Hub fails, those that are cached."""
    with _plain_errors(name, snapshot.name):
        try:
            return huggingface_hub.list_repo_files(name, revision=snapshot.name, token=token)
        except Exception:
            if not any(snapshot.rglob("*.gguf")):
                raise
    return [file.relative_to(snapshot).as_posix() for file in snapshot.rglob("*")]


def fetch_file(name: str, snapshot: Path, filename: str, token: str | None) -> bool:
    """Download one more file into the snapshot. False if the model has no such file."""
    with _plain_errors(name, snapshot.name):
        try:
            huggingface_hub.hf_hub_download(name, filename, revision=snapshot.name, token=token)
        except hub_errors.EntryNotFoundError as error:
            if isinstance(error, hub_errors.LocalEntryNotFoundError):
                raise
            return False
    return True


@contextmanager
def _plain_errors(name: str, revision: str | None) -> Iterator[None]:
    """The Hub's own messages run to many lines, with request ids and addresses."""
    try:
        yield
    except hub_errors.HFValidationError:
        raise InputError(f"{name!r} is neither a folder nor a Hub name such as owner/model. Check the path.") from None
    except Exception as error:
        raise _explain(error, name, revision) from None


def _explain(error: BaseException, name: str, revision: str | None) -> GaudiSpecError:
    cause = error.__cause__ if isinstance(error, hub_errors.LocalEntryNotFoundError) and error.__cause__ else error
    status = getattr(getattr(cause, "response", None), "status_code", None)
    if isinstance(cause, hub_errors.GatedRepoError):
        return InputError(
            f"{name} is gated. Accept its terms at https://huggingface.co/{name}, "
            "then set HF_TOKEN or pass --token with a token of that account."
        )
    if isinstance(cause, hub_errors.LocalTokenNotFoundError):
        return InputError("No Hugging Face token is stored. Log in with `hf auth login`, or set HF_TOKEN.")
    if isinstance(cause, hub_errors.RevisionNotFoundError):
        return InputError(f"{name} has no revision {revision!r}. Check --model_revision.")
    if isinstance(cause, hub_errors.RepositoryNotFoundError) or status in (401, 403, 404):
        return InputError(
            f"{name} is not a folder here, and the Hugging Face Hub has no such model for you. "
            "Check the name; for a private model, set HF_TOKEN or pass --token."
        )
    if isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS):
        return GaudiSpecError(
            f"Cannot store {name} in the Hugging Face cache: {cause.strerror}. Set HF_HOME to another folder."
        )
    if huggingface_hub.constants.HF_HUB_OFFLINE:
        return GaudiSpecError(
            f"{name} is not fully cached, and HF_HUB_OFFLINE is set. Unset it, or pass a local folder."
        )
    return GaudiSpecError(
        f"{name} is not fully cached, and the Hugging Face Hub cannot be reached ({status or type(cause).__name__}). "
        "Check the network and try again, or pass a local folder."
    )
