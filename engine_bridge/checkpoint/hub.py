"""Downloads from the model hub. Only JSON, tokenizer files and safetensors are ever fetched.

Files come one by one, and not through `snapshot_download`. That call fetches in no set order, so an
interrupted download could look complete without its chat template, and its progress names no file.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from tqdm import tqdm

from engine_bridge.checkpoint.config import read_shape
from engine_bridge.checkpoint.shards import INDEX, NO_SAFETENSORS, SINGLE, shard_names
from engine_bridge.protocol.errors import BadInput, StepdeckError, Unavailable
from engine_bridge.protocol.launch import OnLoading
from engine_bridge.support.display import byte_size

# The vocabulary comes last, so that a cache which has it has the rest too.
_TEXT_FILES = (
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "merges.txt",
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
)


def cached_folder(model: str) -> Path | None:
    with _explained(model):
        config = huggingface_hub.try_to_load_from_cache(model, "config.json")
    return Path(config).parent if isinstance(config, str) else None


def download_config(model: str) -> Path:
    with _explained(model):
        # A download would try again for half a minute before it said that there is no network.
        huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(model, "config.json"))
        return _fetch(model, "config.json", None, lambda done, total: None).parent


def download(model: str, weights: bool, progress: OnLoading) -> Path:
    progress(f"Looking up {model}", None)
    folder = download_config(model)
    revision = folder.name  # every file from one commit

    def fetch(name: str, place: str = "") -> None:
        def report(done: float, total: float) -> None:
            progress(f"Downloading {name}{place}, {byte_size(total)}", done / total)

        _fetch(model, name, revision, report)

    with _explained(model):
        offered = set(huggingface_hub.list_repo_files(model, revision=revision))
        for name in filter(offered.__contains__, _TEXT_FILES):
            fetch(name)
        if not weights:
            return folder
        read_shape(folder)  # refuse an unsupported model before its gigabytes
        if INDEX in offered and SINGLE not in offered:
            fetch(INDEX)
        names = shard_names(folder)
        if not offered.issuperset(names):
            raise BadInput(f"{model} {NO_SAFETENSORS}")
        for number, name in enumerate(names, 1):
            fetch(name, f" ({number} of {len(names)})" if len(names) > 1 else "")
    return folder


def _fetch(
    model: str, name: str, revision: str | None, report: Callable[[float, float], None]
) -> Path:
    class Reporter(tqdm):  # type: ignore[misc]
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(total=options.get("total"), disable=True)
            self.done = options.get("initial", 0)

        def update(self, n: float | None = 1) -> None:
            self.done += n or 0
            if self.total:
                report(min(self.done, self.total), self.total)

    return Path(
        huggingface_hub.hf_hub_download(model, name, revision=revision, tqdm_class=Reporter)
    )


@contextmanager
def _explained(model: str) -> Iterator[None]:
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
