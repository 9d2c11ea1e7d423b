"""Files from the Hugging Face Hub, through its own client and cache."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from unified_trainer.model_io.loading import only_gguf_error
from unified_trainer.utils.errors import InputError, install_command

_SETTINGS = ["*.json", "*.txt", "*.jinja", "*.model"]
_IN_SUBFOLDERS = ["*/*.json", "*/*.txt", "*/*.model", "*/*.py"]
"""The files that are not fetched, which leaves those of `additional_chat_templates/`."""


@lru_cache(16)
def fetch_settings(name: str, revision: str | None = None, *, code: bool = False) -> Path:
    """Fetch a model's small files, and return their folder, whose name is the commit."""
    with _explain_hub_errors(name, revision):
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils import tqdm

        class HiddenProgress(tqdm):
            def __init__(self, *args: Any, **options: Any) -> None:
                super().__init__(*args, **options | {"disable": True})

        wanted: Any = {
            "allow_patterns": [*_SETTINGS, "*.py"] if code else _SETTINGS,
            "ignore_patterns": _IN_SUBFOLDERS,
            "tqdm_class": HiddenProgress,
        }
        if revision and re.fullmatch("[0-9a-f]{40}", revision) and not code:  # A commit never changes.
            with suppress(OSError):
                folder = Path(snapshot_download(name, revision=revision, local_files_only=True, **wanted))
                if any(folder.glob("*config.json")):
                    return folder
        return Path(snapshot_download(name, revision=revision, **wanted))


def cached_settings(name: str, revision: str | None) -> Path | None:
    """Return the folder of `fetch_settings` if the cache has it, without asking the Hub."""
    with suppress(ImportError, ValueError):
        from huggingface_hub import try_to_load_from_cache

        if isinstance(file := try_to_load_from_cache(name, "config.json", revision=revision), str):
            return Path(file).parent
    return None


def fetch_file(name: str, commit: str, file: str) -> None:
    """Fetch a file into the folder of `fetch_settings`."""
    with _explain_hub_errors(name, commit, file):
        from huggingface_hub import hf_hub_download

        hf_hub_download(name, file, revision=commit)


def fetch_gguf(path: Path, revision: str | None) -> tuple[Path, str]:
    """Fetch `owner/repo/file.gguf`, with all its parts. Return its place in the cache, and the commit."""
    name, file = "/".join(path.parts[:2]), "/".join(path.parts[2:])
    with _explain_hub_errors(name, revision, file):
        from huggingface_hub import hf_hub_download

        local = Path(hf_hub_download(name, file, revision=revision))
    commit = local.parents[len(path.parts) - 3].name
    if first := re.fullmatch(r"(.*)-00001-of-(\d{5})\.gguf", file):
        for number in range(2, int(first[2]) + 1):
            fetch_file(name, commit, f"{first[1]}-{number:05}-of-{first[2]}.gguf")
    return local, commit


def refuse_gguf_files(name: str, revision: str | None) -> None:
    """Say how to name a model's GGUF files, if the Hub has some. It is for one that lacks the usual files."""
    files: list[str] = []
    with suppress(InputError), _explain_hub_errors(name, revision):
        from huggingface_hub import model_info

        files = sorted(file.rfilename for file in model_info(name, revision=revision).siblings or ())
    if files := [file for file in files if file.endswith(".gguf")]:
        raise only_gguf_error(Path(name), files) from None


@contextmanager
def _explain_hub_errors(name: str, revision: str | None, file: str | None = None) -> Iterator[None]:
    if find_spec("huggingface_hub") is None:
        fix = f"Name a run folder or a model's. For a Hub name, run {install_command('hf')}."
        raise InputError(f"{name} does not exist. {fix}")
    try:
        yield
    except Exception as error:  # The client raises its own kinds, and those of its HTTP library.
        cause: BaseException | None = error
        while cause and not hasattr(getattr(cause, "response", None), "status_code"):
            cause = cause.__cause__ or cause.__context__
        status = cause.response.status_code if cause else None  # type: ignore[attr-defined]
        is_network = isinstance(error, ConnectionError | TimeoutError)
        if isinstance(error, OSError) and error.errno and not is_network:
            raise InputError(
                f"{name} cannot be kept in the Hub's cache: {error}. Free some space, or set HF_HOME."
            ) from None
        if file and file.endswith(".gguf") and status == 404:
            raise InputError(
                f"{name}/{file} does not exist here, and the Hub has no such file. Check the name."
            ) from None
        if file and status == 404:
            refuse_gguf_files(name, revision)
            raise InputError(
                f"{name} has no {file}, and weights in any other form are not read. Load it in Transformers, "
                f"save it with `save_pretrained`, and name that folder."
            ) from None
        if status in (401, 403, 404) or isinstance(error, ValueError):
            at = f" at the revision `{revision}`" if revision else ""
            raise InputError(
                f"{name} does not exist here, and the Hub has no such model{at}, or none that you may read. "
                f"Check the name. For a private or gated model, run `hf auth login`."
            ) from None
        raise InputError(
            f"{name} does not exist here or in the Hub's cache, and the Hub cannot be reached"
            f"{f' (status {status})' if status else ''}. Check the network and HF_HUB_OFFLINE. Name a "
            f"run folder or a model's to do without them."
        ) from None
