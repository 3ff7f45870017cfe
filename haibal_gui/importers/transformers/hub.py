"""Models on the Hugging Face Hub, named `hf://owner/name`. No other module uses the network."""

from pathlib import Path
from typing import Any, NamedTuple

from haibal_gui.core.errors import FileError, HaibalError
from haibal_gui.core.progress import ProgressCallback, ignore_progress, scale_progress
from haibal_gui.importers.transformers.checkpoints import WEIGHT_FILE_NAMES
from haibal_gui.importers.transformers.importer import CONFIG_NAME, import_config
from haibal_gui.model.diagram import Diagram, Transaction
from haibal_gui.model.nodes import replace
from haibal_gui.serialization.json_files import parse_json, read_bytes

_SCHEME = "hf:"


class Repository(NamedTuple):
    """A model repository, and optionally a branch, tag or commit of it."""

    name: str
    revision: str | None = None

    def __str__(self) -> str:
        return f"{_SCHEME}//{self.name}{f'@{self.revision}' if self.revision else ''}"


def parse_repository(path: Path | None) -> Repository | None:
    """Return the repository that `path` names as `hf://owner/name[@revision]`, or None."""
    if path is None or path.parts[:1] != (_SCHEME,):
        return None
    name, _, revision = "/".join(path.parts[1:]).partition("@")
    return Repository(name, revision or None)


def import_repository(
    repository: Repository, with_weights: bool = False, progress: ProgressCallback = ignore_progress
) -> Diagram:
    """Download the config, and if `with_weights` the weights, and return their diagram."""
    config_path = _download_file(repository, CONFIG_NAME, scale_progress(progress, 0, 0))
    if config_path is None:
        raise FileError(f"{repository} has no {CONFIG_NAME}, so it is not a transformers model.")
    config = parse_json(read_bytes(config_path), repository)
    if not isinstance(config, dict):
        raise FileError(f"The {CONFIG_NAME} of {repository} is not a JSON object.")
    diagram = import_config(config, repository)  # Rejects the config before a long download.
    if with_weights:
        diagram = import_config(config, repository, download_weights(repository, progress))
    diagram.source = Path(str(repository))
    return diagram


def find_weightless_repository(diagram: Diagram) -> Repository | None:
    """Return the repository that `diagram` was opened from, if it has no checkpoint file yet.

    `source` is never saved, so opening a diagram file cannot cause a download.
    """
    has_file = (diagram.metadata.checkpoint or {}).get("file")
    return None if has_file else parse_repository(diagram.source)


def fetch_missing_weights(diagram: Diagram) -> Diagram:
    """Return `diagram`, or a copy with downloaded weights if it is a repository's config alone."""
    if repository := find_weightless_repository(diagram):
        diagram = diagram.create_snapshot()
        attach_checkpoint(Transaction(diagram), import_repository(repository, with_weights=True))
    return diagram


def resolve_weights_path(path: Path) -> Path:
    """Return `path`, or the downloaded weights file if `path` names a repository."""
    return download_weights(repository) if (repository := parse_repository(path)) else path


def attach_checkpoint(transaction: Transaction, downloaded: Diagram) -> None:
    """Give a diagram, which may have been edited, the checkpoint of its `downloaded` original."""
    metadata, checkpoint = transaction.diagram.metadata, downloaded.metadata.checkpoint or {}
    file_rules = {repr(rule["layer"]): rule for rule in checkpoint["matching"]}
    own_rules = {
        repr(rule.get("layer")): rule for rule in (metadata.checkpoint or {}).get("matching", [])
    }
    # The file decides the spelling of keys, but a layer that was reinitialized stays so.
    rules = [
        rule if rule.get("keys") is None else file_rules.get(layer, rule)
        for layer, rule in own_rules.items()
    ]
    for name, original in downloaded.nodes.items():
        node = transaction.nodes.get(name)
        # Only the file shows whether a head is really tied to the embeddings.
        if node and node.shares != original.shares and node.params == original.params:
            transaction.put_node(replace(node, shares=original.shares))
            rules += [file_rules[repr(name)]] if repr(name) in file_rules else []
    transaction.set_metadata(replace(metadata, checkpoint=checkpoint | {"matching": rules}))


def download_weights(repository: Repository, progress: ProgressCallback = ignore_progress) -> Path:
    """Download the weights into huggingface_hub's cache. Return the file, or the shard index."""
    paths = (_download_file(repository, name, progress) for name in WEIGHT_FILE_NAMES)
    path = next(filter(None, paths), None)
    if path is None:
        raise FileError(f"{repository} has no weights: none of {', '.join(WEIGHT_FILE_NAMES)}.")
    shard_names = _list_shard_names(path) if path.suffix == ".json" else []
    for index, name in enumerate(shard_names):
        shard_progress = progress
        if progress is not ignore_progress:
            bounds = index / len(shard_names), (index + 1) / len(shard_names)
            shard_progress = scale_progress(progress, *bounds)
        if _download_file(repository, name, shard_progress) is None:
            raise FileError(f"{repository} lacks the shard {name!r}, which {path.name} lists.")
    return path


def _list_shard_names(index_path: Path) -> list[str]:
    from haibal_gui.serialization.arrays.shard_index import validate_shard_name

    match parse_json(read_bytes(index_path), index_path):
        case {"weight_map": dict(weight_map)}:
            names = sorted(set(map(str, weight_map.values())))
        case _:
            raise FileError(f'{index_path} is not a shard index: it lacks "weight_map".')
    for name in names:
        validate_shard_name(index_path, name)
    return names


def _download_file(repository: Repository, name: str, progress: ProgressCallback) -> Path | None:
    """Return the cached path of the file `name`, or None if the repository does not have it."""
    from huggingface_hub import errors, hf_hub_download

    progress(0, f"Downloading {name}")
    # Without a callback, as in a command, huggingface_hub draws its own bar in the terminal.
    bar_class = None if progress is ignore_progress else _create_progress_bar_class(progress)
    try:
        path = hf_hub_download(
            repository.name, name, revision=repository.revision, tqdm_class=bar_class
        )
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.HFValidationError as error:
        raise FileError(f"{repository} is not a model name. Write hf://owner/name.") from error
    except errors.GatedRepoError as error:
        raise FileError(
            f"{repository} is gated. Request access on its page, then run: hf auth login"
        ) from error
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError) as error:
        raise FileError(
            f"{repository} was not found. Check the name, or for a private model run: hf auth login"
        ) from error
    except HaibalError:
        raise
    except Exception as error:  # The HTTP and Xet clients have no common base class.
        progress(0, "")  # Raises if the failure is a cancellation that a client has wrapped.
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise FileError(f"{name} of {repository} could not be downloaded: {reason}") from error
    return Path(path)


def _create_progress_bar_class(progress: ProgressCallback) -> Any:
    """Return a tqdm class that draws nothing and calls `progress`, which raises to cancel."""
    from huggingface_hub.utils.tqdm import tqdm

    class ProgressBar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})  # type: ignore[no-untyped-call]

        def update(self, byte_count: float | None = 1) -> None:
            self.n += byte_count or 0
            progress(min(self.n / self.total, 1) if self.total else 0, "")

    return ProgressBar
