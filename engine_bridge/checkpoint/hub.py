"""Downloads from the model hub. Only JSON, tokenizer files and safetensors are ever fetched.

Files come one by one, and not through `snapshot_download`. That call fetches in no set order, so an
interrupted download could look complete without its chat template, and its progress names no file.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from tqdm import tqdm

from engine_bridge.checkpoint.config import read_shape
from engine_bridge.checkpoint.shards import INDEX, NO_SAFETENSORS, SINGLE, shard_names
from engine_bridge.checkpoint.vocabulary import NO_TOKENIZER, TOKENIZER, read_settings
from engine_bridge.protocol.errors import BadInput, StepdeckError, Unavailable
from engine_bridge.protocol.launch import OnLoading
from engine_bridge.support.display import byte_size

# The tokenizer comes last, so that a cache which has it has the rest too.
_TEXT_FILES = (
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "merges.txt",
    "tokenizer.model",
    "vocab.json",
    TOKENIZER,
)


def cached_folder(model: str) -> Path | None:
    with _hub_errors(model):
        config = huggingface_hub.try_to_load_from_cache(model, "config.json")
    return Path(config).parent if isinstance(config, str) else None


def never_asked_for(model: str, cached: Path) -> list[str]:
    """The tokenizer and generation files that the cache lacks, and that the hub may have."""
    needed = ["tokenizer_config.json", "generation_config.json"]
    if not ("chat_template" in read_settings(cached) or (cached / "chat_template.json").exists()):
        needed.append("chat_template.jinja")
    find = partial(huggingface_hub.try_to_load_from_cache, model, revision=cached.name)
    return [name for name in needed if find(name) is None]


def download_config(model: str, revision: str | None = None) -> Path:
    with _hub_errors(model):
        # A download would try again for half a minute before it said that there is no network.
        url = huggingface_hub.hf_hub_url(model, "config.json", revision=revision)
        huggingface_hub.get_hf_file_metadata(url)
        return _fetch(model, "config.json", revision, lambda fraction, size: None).parent


def download(model: str, weights: bool, progress: OnLoading) -> Path:
    """Download a model. A cached commit is completed, so its weights are not fetched again."""
    progress(f"Looking up {model}", None)
    cached = cached_folder(model)
    folder = download_config(model, cached.name if cached else None)
    revision = folder.name  # every file from one commit

    def fetch(name: str, place: str = "") -> None:
        def report(fraction: float, size: float) -> None:
            progress(f"Downloading {name}{place}, {byte_size(size)}", fraction)

        _fetch(model, name, revision, report)

    with _hub_errors(model):
        offered = set(huggingface_hub.list_repo_files(model, revision=revision))
        for name in _TEXT_FILES:
            if name in offered:
                fetch(name)
            else:
                _note_absence(folder, name)
        if weights:
            read_shape(folder)  # refuse an unsupported model before its gigabytes
        if TOKENIZER not in offered:
            raise BadInput(f"{model} {NO_TOKENIZER}")
        if not weights:
            return folder
        if INDEX in offered and SINGLE not in offered:
            fetch(INDEX)
        names = shard_names(folder)
        if not offered.issuperset(names):
            raise BadInput(f"{model} {NO_SAFETENSORS}")
        for number, name in enumerate(names, 1):
            fetch(name, f" ({number} of {len(names)})" if len(names) > 1 else "")
    return folder


def _note_absence(snapshot: Path, name: str) -> None:
    """Mark a file as absent, as the hub's client does after a 404, so no later start asks again."""
    marks = snapshot.parents[1] / ".no_exist" / snapshot.name
    marks.mkdir(parents=True, exist_ok=True)
    (marks / name).touch()


def _fetch(
    model: str, name: str, revision: str | None, report: Callable[[float, float], None]
) -> Path:
    size = furthest = 0.0

    class Reporter(tqdm):  # type: ignore[misc]
        """A progress bar that reports the furthest that any bar has come: Xet makes one for the
        network and one for the disk, and a retry may start over."""

        def __init__(self, *args: Any, **options: Any) -> None:
            nonlocal size
            super().__init__(total=options.get("total"), disable=True)
            self.done, size = options.get("initial", 0), size or self.total

        def update(self, n: float | None = 1) -> None:
            nonlocal furthest
            self.done += n or 0
            furthest = max(furthest, self.done)
            if size:
                report(min(furthest / size, 1), size)

    return Path(
        huggingface_hub.hf_hub_download(model, name, revision=revision, tqdm_class=Reporter)
    )


@contextmanager
def _hub_errors(model: str) -> Iterator[None]:
    try:
        yield
    except StepdeckError:
        raise
    except errors.GatedRepoError:
        raise BadInput(
            f"{model} is gated: accept its terms on the hub, then set HF_TOKEN"
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise BadInput(
            f"{model} is neither a folder nor a model on the hub; check the name, or set HF_TOKEN "
            "if it is private"
        ) from None
    except errors.RemoteEntryNotFoundError:
        raise BadInput(f"{model} has no config.json, so it is not a transformers model") from None
    except Exception as error:  # the client lets its transport's and the disk's errors through
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise Unavailable(
            f"{model} is not in the cache and cannot be downloaded ({cause:.200}); check the name "
            "and the network, or give --model a folder"
        ) from None
