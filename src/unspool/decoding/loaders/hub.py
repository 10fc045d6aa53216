"""A model's small files, from the Hugging Face Hub or its local cache."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import constants, errors, hf_hub_download, snapshot_download, try_to_load_from_cache
from huggingface_hub.utils.tqdm import tqdm

from unspool.decoding.loaders.configs import CONFIG_READERS, TEMPLATE_FILE, TEMPLATE_FOLDER
from unspool.decoding.loaders.detect import TOKENIZER_NAMES, find_tokenizer
from unspool.errors import LoadError, UnspoolWarning

_CONFIGS = (*CONFIG_READERS, TEMPLATE_FILE, f"{TEMPLATE_FOLDER}/*.jinja")


class _NoProgressBar(tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"disable": True})  # type: ignore[no-untyped-call]


def fetch_tokenizer(repo_id: str, revision: str | None) -> Path:
    """The tokenizer file of a repo, with its config files beside it."""
    # Nearly every repo has the first of these, and many have others too that we would not read.
    for names in (TOKENIZER_NAMES[:1], TOKENIZER_NAMES[1:]):
        folder, is_complete = _fetch(repo_id, revision, [*names, *_CONFIGS])
        if path := find_tokenizer(folder):
            if not (is_complete and _is_settled(repo_id, folder, "tokenizer_config.json")):
                warnings.warn(
                    f"The Hub cannot be reached, and the cache has only some files of {repo_id!r}, so its end tokens "
                    "or chat template may be missing. Load it once with a connection, or pass a complete folder.",
                    UnspoolWarning,
                    stacklevel=5,
                )
            return path
    raise LoadError(
        f"The Hub repo {repo_id!r} has no tokenizer file. If it holds GGUF files, download one and pass its path; "
        "otherwise pass the repo that it was made from, or a transformers tokenizer."
    )


def _is_settled(repo_id: str, folder: Path, name: str) -> bool:
    """Whether the file is there, or the repo is known to lack it. Offline, any cached folder passes for a snapshot."""
    commit = folder.name
    if try_to_load_from_cache(repo_id, name, revision=commit) is not None:
        return True
    try:
        hf_hub_download(repo_id, name, revision=commit)  # the cache also remembers that there is none
    except Exception as error:
        return isinstance(error, errors.RemoteEntryNotFoundError)
    return True


def _fetch(repo_id: str, revision: str | None, patterns: Sequence[str]) -> tuple[Path, bool]:
    """The folder, and whether the Hub's client takes it for complete."""
    download = partial(snapshot_download, repo_id, revision=revision, allow_patterns=list(patterns))
    try:
        return Path(download(tqdm_class=_NoProgressBar)), True
    except errors.RevisionNotFoundError as error:
        raise LoadError(
            f"The Hub repo {repo_id!r} has no revision {revision or 'main'!r}. Give a branch, a tag or a commit's hash."
        ) from error
    except errors.HFValidationError:
        raise LoadError(f"{repo_id!r} is neither a file, a folder nor a Hub id such as 'org/name'.") from None
    except errors.GatedRepoError as error:
        raise LoadError(
            f"The Hub repo {repo_id!r} is gated. Ask for access on its page, then run `hf auth login` or set HF_TOKEN."
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise LoadError(
            f"{repo_id!r} is neither a file or folder here nor a repo on the Hub. Check the spelling; "
            "for a private repo, run `hf auth login` or set HF_TOKEN."
        ) from error
    except Exception as error:  # the HTTP client's errors differ between versions of huggingface_hub
        with suppress(OSError):  # one failed request takes nothing from a cache that has it all
            if find_tokenizer(folder := Path(download(local_files_only=True))):
                return folder, True
        if cached := _cached_folder(repo_id, revision):
            return cached, False
        name = f"{repo_id!r} at revision {revision!r}" if revision else repr(repo_id)
        raise LoadError(f"{name} is neither a file or folder here nor in the cache, and {_why(error)}") from error


def _cached_folder(repo_id: str, revision: str | None) -> Path | None:
    """Another library may have cached the tokenizer without all that we ask for."""
    for name in TOKENIZER_NAMES:
        if isinstance(path := try_to_load_from_cache(repo_id, name, revision=revision), str):
            return Path(path).parent
    return None


def _why(error: BaseException) -> str:
    if constants.HF_HUB_OFFLINE:
        return "offline mode is on. Unset HF_HUB_OFFLINE to download it."
    cause = error.__cause__ or error
    if isinstance(cause, errors.HfHubHTTPError):
        return f"the Hub answered with status {cause.response.status_code}. Check the name and your access to it."
    return f"it cannot be downloaded ({cause}). Check the connection to the Hub, or pass a local folder."
