"""A model's small files, from the Hugging Face Hub or its local cache."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants, errors, hf_hub_download, snapshot_download, try_to_load_from_cache
from huggingface_hub.utils.tqdm import tqdm

from unspool.decoding.loaders.chat_templates import TEMPLATE_FILE, TEMPLATE_FOLDER
from unspool.decoding.loaders.configs import CONFIG_READERS
from unspool.decoding.loaders.detect import TOKENIZER_NAMES, find_tokenizer
from unspool.errors import LoadError, UnspoolWarning

_CONFIGS = (*CONFIG_READERS, TEMPLATE_FILE, f"{TEMPLATE_FOLDER}/*.jinja")


class _NoProgressBar(tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"disable": True})  # type: ignore[no-untyped-call]


def fetch_tokenizer(repo_id: str, revision: str | None) -> Path:
    """Download a repo's tokenizer file with its config files beside it, and return its path."""
    # Nearly every repo has one of the JSON files, and many have others too that we would not read.
    for names in (TOKENIZER_NAMES[:2], TOKENIZER_NAMES[2:]):
        folder, is_complete = _fetch(repo_id, revision, [*names, *_CONFIGS])
        if path := find_tokenizer(folder):
            if not is_complete or _may_lack_files(repo_id, folder):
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


def _may_lack_files(repo_id: str, folder: Path) -> bool:
    """Whether a cached folder may lack a file that matters. Offline, any folder passes for a snapshot."""
    # Where the client has cached the repo's listing, as its newer versions do, it has checked the folder already.
    if cached_listing := getattr(huggingface_hub, "get_cached_repo_tree", None):
        with suppress(Exception):
            if cached_listing(repo_id, revision=folder.name):
                return False
    return not all(_is_settled(repo_id, folder, name) for name in _files_that_matter(folder))


def _files_that_matter(folder: Path) -> list[str]:
    """List the files without which a model would load, and then prompt or stop wrongly."""
    names = ["tokenizer_config.json"]
    if any(folder.glob("*.safetensors")):  # whatever fetched the weights has fetched these too
        return names
    names.append("generation_config.json")
    config = folder / "tokenizer_config.json"
    has_template = config.is_file() and b'"chat_template"' in config.read_bytes()
    if not has_template and not (folder / "chat_template.json").is_file():
        names.append(TEMPLATE_FILE)
    return names


def _is_settled(repo_id: str, folder: Path, name: str) -> bool:
    """Whether the file is cached, or the repo is known to lack it."""
    commit = folder.name
    if try_to_load_from_cache(repo_id, name, revision=commit) is not None:
        return True
    try:
        hf_hub_download(repo_id, name, revision=commit)  # the cache also remembers that there is none
    except Exception as error:
        answer = error if isinstance(error, errors.HfHubHTTPError) else error.__cause__  # a mirror's 404 is the cause
        return isinstance(answer, errors.HfHubHTTPError) and answer.response.status_code == 404
    return True


def _fetch(repo_id: str, revision: str | None, patterns: Sequence[str]) -> tuple[Path, bool]:
    """Download the files that match. Return their folder, and whether the Hub's client takes it for complete."""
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
    """Find a tokenizer in the cache, where another library may have put it without all that we ask for."""
    for name in TOKENIZER_NAMES:
        if isinstance(path := try_to_load_from_cache(repo_id, name, revision=revision), str):
            return Path(path).parent
    return None


def _why(error: BaseException) -> str:
    """Say why a download failed, and what to do about it."""
    if constants.HF_HUB_OFFLINE:
        return "offline mode is on. Unset HF_HUB_OFFLINE to download it."
    cause = error.__cause__ or error
    if isinstance(cause, errors.HfHubHTTPError):
        return f"the Hub answered with status {cause.response.status_code}. Check the name and your access to it."
    return f"it cannot be downloaded ({cause}). Check the connection to the Hub, or pass a local folder."
