"""Account for the files of a source's folder."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

from portamento.conversion.parts.kinds import FileKind, is_file, is_folder, kind_of
from portamento.formats import limits
from portamento.model import LoadOptions, Model
from portamento.recipes.ledger import Fate, Plan, SourcePart
from portamento.sources.source import Adapted
from portamento.targets.target import Bundle, Target
from portamento.tensors import Checkpoint

_MOST_IN_A_FOLDER = 12
"""A folder that is left out with more entries than this is named as a whole."""
_MOST_OF_A_KIND = 1000

_CONFIGS = ("config.json", "train.yaml", "config.yaml", "torchaudio.json", "portamento.json")
_OF_A_MODEL = (FileKind.CARD, FileKind.ADAPTER, FileKind.LANGUAGE_MODEL, FileKind.CMVN, FileKind.SETTINGS)
_OF_A_PROGRAM = ("Manifest.json", "coremldata.bin", "metadata.json", "analytics")

_WEIGHTS: Fate = ("changed", "the ledger has its tensors")
_READ: Fate = ("changed", "written again in the target's own form")
_MERGED: Fate = ("changed", "an adapter, which is merged")
_COPIED: Fate = ("kept", "")
_UNUSED: Fate = ("dropped", FileKind.SETTINGS.value)


def account_for_files(
    sources: Sequence[Checkpoint],
    model: Model | None,
    target: Target,
    bundle: Bundle,
    load_options: LoadOptions,
    own_cards: Sequence[Path],
    adapted: Adapted | None,
) -> list[SourcePart]:
    """With several folders, each name starts with its source's number, as in the ledger."""
    folders: dict[Path, tuple[int, Checkpoint]] = {}
    for number, source in enumerate(sources, 1):
        folders.setdefault(_folder_of(source), (number, source))
    origins = adapted.origins if adapted else {}
    fates: dict[Path, Fate] = {}
    if model:
        files, named = (tuple(_origin(path, origins) for path in paths) for paths in (model.files, model.named_files))
        model = replace(model, files=files, named_files=named)
        fates |= {_absolute(path): _UNUSED for path in model.named_files}
        fates |= {_absolute(path): _READ for path in model.files}
    fates |= {_absolute(_origin(path, origins)): _COPIED for path in bundle.copies.values()}
    fates |= {_absolute(path): _MERGED for path in (adapted.files if adapted else ())}
    for source in sources:
        members = [source.path / name for name in _OF_A_PROGRAM if source.path.is_dir()]
        fates |= {_absolute(path): _WEIGHTS for path in (source.path, *source.files, *members)}
    takes_cards = model is not None and not target.sealed and not target.one_file
    parts = []
    for folder, (number, source) in folders.items():
        own = source.named_by_folder or _has_its_config(folder, fates if model else None, load_options)
        if own and takes_cards:
            fates |= _carry_cards(folder, source, bundle, fates, own_cards)
        prefix = f"{number}:" if len(folders) > 1 else ""
        listed = _listed(folder, fates) if own else _beside_a_bare_file(folder, source.path, fates)
        parts += [SourcePart("file", prefix + name, *fate) for name, fate in _shortened(listed)]
    parts += [part for source in sources for part in _enclosed(source, model, bundle)]
    known = list(folders)
    if adapted and (home := adapted.files[0].parent.resolve()) not in known:
        known.append(home)
        parts += [SourcePart("file", f"adapter:{name}", *fate) for name, fate in _shortened(_listed(home, fates))]
    if model:
        parts += _outside(model, known, fates, load_options)
    return parts


def _enclosed(source: Checkpoint, model: Model | None, bundle: Bundle) -> Iterator[SourcePart]:
    """The files inside an archive."""
    read = model.enclosed_files if model else ()
    unused: Fate = _UNUSED if model else ("dropped", "a container gets tensors alone")
    fates = ((name, _COPIED if name in bundle.kept else _READ if name in read else unused) for name in source.enclosed)
    return (SourcePart("file", f"{source.path.name}/{name}", *fate) for name, fate in _shortened(fates))


def account_for_copies(
    source: Checkpoint, copies: dict[str, Path], load_options: LoadOptions, own_cards: Sequence[Path] | None
) -> list[SourcePart]:
    """For a graph, whose files are only copied. Its cards are added to `copies`, unless `own_cards` is None."""
    folder = _folder_of(source)
    fates = {_absolute(path): _COPIED for path in copies.values()}
    members = [source.path / name for name in _OF_A_PROGRAM if source.path.is_dir()]
    fates |= {_absolute(path): _WEIGHTS for path in (source.path, *source.files, *members)}
    own = source.named_by_folder or _has_its_config(folder, None, load_options)
    if own and own_cards is not None:
        fates |= _carry_cards(folder, source, Bundle(Plan(), [], copies=copies), fates, own_cards)
    listed = _listed(folder, fates) if own else _beside_a_bare_file(folder, source.path, fates)
    return [SourcePart("file", name, *fate) for name, fate in _shortened(listed)]


def _origin(path: Path, origins: Mapping[Path, Path]) -> Path:
    """The user's own path for a file in a merged model's folder of links."""
    link = next((one for one in (path, *path.parents) if one in origins), None)
    return origins[link] / path.relative_to(link) if link else path


def _outside(
    model: Model, folders: Sequence[Path], fates: Mapping[Path, Fate], load_options: LoadOptions
) -> Iterator[SourcePart]:
    """The files that a config points to elsewhere, as a recipe's does to its data folder."""
    given = (load_options.config, load_options.vocab)
    for path in dict.fromkeys(_absolute(one) for one in (*model.files, *model.named_files) if one not in given):
        if not any(folder in path.parents for folder in folders):
            yield SourcePart("file", Path(os.path.relpath(path, folders[0])).as_posix(), *fates[path])


def _absolute(path: Path) -> Path:
    """A link keeps its own name and place, as those in the Hub's cache must."""
    return path.parent.resolve() / path.name


def _shown(path: Path) -> str:
    return f"{path.name}/" if is_folder(path) else path.name


def _folder_of(source: Checkpoint) -> Path:
    return _absolute(source.path) if source.path.is_dir() else source.path.parent.resolve()


def _has_its_config(folder: Path, fates: Mapping[Path, Fate] | None, load_options: LoadOptions) -> bool:
    """Then the folder is the model's. Without `fates` no config was read, so one of a usual name will do."""
    if fates is None:
        return any(is_file(folder / name) for name in _CONFIGS)
    given = [_absolute(path) for path in (load_options.config, load_options.vocab) if path]
    read = (path for path, fate in fates.items() if fate == _READ and path not in given)
    return any(path.parent == folder and path.suffix in (".json", ".yaml", ".yml") for path in read)


def _children(folder: Path, most: int | None = None) -> list[Path]:
    try:
        with os.scandir(folder) as entries:
            return sorted(Path(entry.path) for entry in islice(entries, most))
    except OSError:
        return []


def _carry_cards(
    folder: Path, source: Checkpoint, bundle: Bundle, fates: Mapping[Path, Fate], own_cards: Sequence[Path]
) -> dict[Path, Fate]:
    # A port gets published, so a link is followed only within the folder, or to where the weights are.
    homes = (folder, source.path.resolve().parent)
    found: dict[Path, Fate] = {}
    for path in _children(folder):
        if path in fates or kind_of(path) is not FileKind.CARD:
            continue
        if not is_file(path) or not os.access(path, os.R_OK):
            found[path] = ("dropped", "they can't be read")
        elif not any(path.resolve().is_relative_to(home) for home in homes):
            found[path] = ("dropped", "links to outside the folder")
        elif path.stat().st_size > limits.TEXT_BYTES:
            found[path] = ("dropped", "too large for a text")
        elif path.name in bundle.copies or path.name in bundle.texts:
            found[path] = ("dropped", "the port has another file of that name")
        elif any(card.name.lower() == path.name.lower() for card in own_cards):
            found[path] = ("dropped", "the output's folder has your own, which stays")
        else:
            bundle.copies[path.name] = path
            found[path] = _COPIED
    return found


def _listed(folder: Path, fates: Mapping[Path, Fate], prefix: str = "") -> Iterator[tuple[str, Fate]]:
    children = _children(folder)
    if not children:
        yield prefix or "./", ("dropped", "the folder can't be listed")
    for path in children:
        if path in fates:
            yield prefix + _shown(path), fates[path]
        elif is_folder(path) and (inside := _fates_inside(path, fates)):
            yield from _listed(path, inside, prefix + _shown(path))
        else:
            kind = kind_of(path)
            yield from ((prefix + one, ("dropped", kind.value)) for one in _spelled_out(path, kind))


def _fates_inside(folder: Path, fates: Mapping[Path, Fate]) -> dict[Path, Fate]:
    """By their paths through `folder`, which may be a link. One that leads back up is not followed."""
    real = folder.resolve()
    if folder.parent.resolve().is_relative_to(real):
        return {}
    return {folder / path.relative_to(real): fate for path, fate in fates.items() if real in path.parents}


def _spelled_out(path: Path, kind: FileKind) -> list[str]:
    """A file's name; or for a folder, what it holds if that is little."""
    if not is_folder(path):
        return [path.name]
    children = [] if kind is FileKind.HOUSEKEEPING or path.is_symlink() else _children(path, _MOST_IN_A_FOLDER + 1)
    if not 0 < len(children) <= _MOST_IN_A_FOLDER:
        return [f"{path.name}/"]
    return [f"{path.name}/{_shown(child)}" for child in children]


def _beside_a_bare_file(folder: Path, weights: Path, fates: Mapping[Path, Fate]) -> Iterator[tuple[str, Fate]]:
    """The folder may be anyone's downloads: nothing is taken from it, and only what could be the model's is named."""
    for path, fate in fates.items():
        if folder in path.parents:
            yield path.relative_to(folder).as_posix(), fate
    used = {*fates, *(parent for path in fates for parent in path.parents)}
    for path in _children(folder):
        if path in used:
            continue
        kind = kind_of(path)
        namesake = path.name.startswith(f"{weights.stem}.") and kind is not FileKind.WEIGHTS
        if namesake or kind in _OF_A_MODEL:
            yield _shown(path), ("dropped", "beside a bare file, and perhaps not its own")


def _shortened(listed: Iterator[tuple[str, Fate]]) -> Iterator[tuple[str, Fate]]:
    """A corpus may share the model's folder."""
    counts: dict[Fate, int] = {}
    for name, fate in listed:
        counts[fate] = counts.get(fate, 0) + 1
        if fate[0] != "dropped" or counts[fate] <= _MOST_OF_A_KIND:
            yield name, fate
    for fate, count in counts.items():
        if fate[0] == "dropped" and count > _MOST_OF_A_KIND:
            yield f"{count - _MOST_OF_A_KIND:,} more files", fate
