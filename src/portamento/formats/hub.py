"""Models named by a Hugging Face id: ORG/NAME[/SUBFOLDER][@REVISION]."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from portamento.errors import PortamentoError, first_line, some, suggest
from portamento.formats import foreign
from portamento.formats.folders import checkpoint_in, is_coreml
from portamento.formats.hub_files import WEIGHT_ENDINGS, above_its_graphs, named_by, select

_ID = re.compile(r"(?P<repository>(?a:\w[\w.-]*/\w[\w.-]*))(?P<inner>(/[^/@]+)*)/?(@(?P<revision>[^@\s]+))?")


@dataclass(frozen=True)
class _Address:
    repository: str
    inner: str
    """A folder or a file of the repository; empty for all of it."""
    revision: str | None

    def __str__(self) -> str:
        return self.spelled(self.inner) + self.at

    @property
    def at(self) -> str:
        return f"@{self.revision}" if self.revision else ""

    def spelled(self, path: str) -> str:
        return f"{self.repository}/{path}".removesuffix("/")


def _address(source: str | os.PathLike[str]) -> _Address | None:
    """None for what is more likely a path with a slip in it."""
    found = _ID.fullmatch(source) if isinstance(source, str) else None
    if found is None or {".", ".."} & set(found["inner"].split("/")):
        return None
    repository = Path(found["repository"])
    if not found["revision"] and (repository.suffix in WEIGHT_ENDINGS or repository.parent.exists()):
        return None
    return _Address(found["repository"], found["inner"].strip("/"), found["revision"])


def locate(source: str | os.PathLike[str]) -> Path:
    """The file or folder that `source` stands for, downloading it if it is a Hub id."""
    path = Path(source).expanduser()
    if path.exists():
        return path
    if address := _address(source):
        return _fetch(address)
    if Path(f"{path}.index").is_file():  # TensorFlow names a checkpoint by what its files start with
        raise foreign.TENSORFLOW_CHECKPOINT.refusal(f"{source}.index")
    raise PortamentoError(
        f"{source} does not exist", "Give a file, a folder, or a Hugging Face id such as owner/model."
    )


def locate_file(repository: str, name: str) -> Path:
    """One small file of a repository, without its weights. With no connection, it is the cache's."""
    import huggingface_hub as hub

    try:
        return Path(hub.hf_hub_download(repository, name))
    except Exception as error:  # the HTTP client, and so its errors, change with the Hub library's version
        raise PortamentoError(
            f"the Hugging Face Hub didn't give {repository}/{name} ({first_line(error)})", "Check the connection."
        ) from error


def _origin(folder: Path) -> _Address | None:
    """For a folder of the Hub's cache: where it came from."""
    for snapshot in (folder, *folder.parents):
        kind, *names = snapshot.parent.parent.name.split("--")
        if snapshot.parent.name == "snapshots" and kind == "models" and len(names) == 2:
            inner = "/".join(folder.relative_to(snapshot).parts)
            return _Address("/".join(names), inner, snapshot.name)
    return None


def is_cached(folder: Path) -> bool:
    return _origin(folder) is not None


def fetch_into(folder: Path, names: Sequence[str]) -> Path | None:
    """The first of these files that a cached folder's repository has at that commit."""
    from huggingface_hub import errors

    if (address := _origin(folder)) is None:
        return None
    for name in names:
        path = f"{address.inner}/{name}".removeprefix("/")
        try:
            return _download_file(address, path, None) / path
        except errors.RemoteEntryNotFoundError:
            continue
        except Exception as error:  # the HTTP client, and so its errors, change with the Hub library's version
            raise PortamentoError(
                f"the Hugging Face Hub didn't give {address.spelled(path)} ({first_line(error)})",
                f"Check the connection, or download it into {folder}.",
            ) from error
    return None


def cached_folder(name: str) -> Path | None:
    """Of a model that was loaded from the Hub before. Nothing is downloaded."""
    address = _address(name)
    return _cached(address) if address else None


def _fetch(address: _Address) -> Path:
    import huggingface_hub as hub
    from huggingface_hub import errors

    listed = False
    try:
        # Not list_repo_files: with no connection, it retries for half a minute before the cache can be used.
        files = hub.model_info(address.repository, revision=address.revision, files_metadata=True).siblings or []
        listed = True
        return _download(address, {file.rfilename: file.size or 0 for file in files})
    except PortamentoError:
        raise
    except errors.GatedRepoError as error:
        raise PortamentoError(
            f"{address.repository} is gated on the Hugging Face Hub",
            "Accept its terms on its page, then run: hf auth login",
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise PortamentoError(
            f"{address} does not exist: it is neither a path here nor a model on the Hugging Face Hub",
            "Check the spelling. For a private model, run: hf auth login",
        ) from error
    except errors.RevisionNotFoundError as error:
        raise PortamentoError(
            f"{address.repository} has no revision {address.revision} on the Hugging Face Hub",
            "After the @, give one of its branches, tags or commits.",
        ) from error
    except Exception as error:  # the HTTP client, and so its errors, change with the Hub library's version
        # After a download that broke off, the cache is known to lack something.
        if not listed and (cached := _cached(address)):
            return cached
        raise PortamentoError(
            f"{address} does not exist here, and the Hugging Face Hub didn't give it ({first_line(error)})",
            "Check the name and the connection, or download the model and give its folder.",
        ) from error


def _download(address: _Address, everything: dict[str, int]) -> Path:
    folder, named = address.inner, ""
    if above := above_its_graphs(address.inner, everything):
        folder, named = above
    elif address.inner in everything:
        folder, _, named = address.inner.rpartition("/")
    prefix = f"{folder}/" if folder else ""
    sizes = {path.removeprefix(prefix): size for path, size in everything.items() if path.startswith(prefix)}
    if folder and not sizes:
        folders = sorted({path.rpartition("/")[0] for path in everything} - {""})
        raise PortamentoError(
            f"{address.repository}{address.at} has no folder or file {folder}",
            suggest(folder, [*folders, *everything]),
            f"Its folders are {some(folders, 8)}." if folders else "It has no folders: give its name alone.",
        )
    selection = select(sizes, named, address.spelled(folder), address.at)
    snapshot: Path | None = None
    taken: set[str] = set()
    # The weights come last: with no connection, a cache that has them is then known to have the rest.
    for paths in (selection.companions, selection.weights):
        pending = [prefix + path for path in paths]
        while pending:
            path = pending.pop()
            if path not in taken:
                taken.add(path)
                snapshot = _download_file(address, path, snapshot)
                pending += named_by(snapshot, path, everything)
    assert snapshot is not None
    return snapshot / folder / selection.opened


def _download_file(address: _Address, path: str, snapshot: Path | None) -> Path:
    """Gives the cache's folder for its commit. `snapshot` is that of the files before it."""
    import huggingface_hub as hub

    if snapshot and (snapshot / path).is_file():
        return snapshot
    # Not snapshot_download: it lists the repository again, in a way that some mirrors don't serve.
    file = Path(hub.hf_hub_download(address.repository, path, revision=address.revision))
    found = file.parents[path.count("/")]
    if snapshot and found != snapshot:
        raise PortamentoError(f"{address} changed on the Hub while it was downloaded", "Run the command again.")
    return found


def _cached(address: _Address) -> Path | None:
    import huggingface_hub as hub

    try:
        snapshot = hub.snapshot_download(
            address.repository, revision=address.revision, allow_patterns=[], local_files_only=True
        )
        path = Path(snapshot, address.inner)
        if path.is_file() or is_coreml(path):
            return path
        packages = list(filter(is_coreml, path.iterdir()))
        try:
            checkpoint_in(path)
        except PortamentoError:
            return packages[0] if len(packages) == 1 else None
    except (OSError, ValueError):
        return None
    return path
