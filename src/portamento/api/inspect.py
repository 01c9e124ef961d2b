"""`inspect` and `diff`: look at weights without running anything."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from portamento.conversion.record import read_record
from portamento.errors import PortamentoError, some
from portamento.families import recognise
from portamento.formats.graph_files import SUBFOLDER, JoinedGraphs
from portamento.model import Assumption, LoadOptions
from portamento.recipes.roles import Role, roles
from portamento.recipes.select import Undecided
from portamento.report.tree import Subtree, components
from portamento.sources.adapter_files import find_adapter
from portamento.sources.adapting import with_adapter
from portamento.sources.artifacts import open_graph
from portamento.sources.named import Weights, checkpoint_of, notes_of, with_classes
from portamento.sources.source import CLASS, Place, Source, load_options_of, take_from
from portamento.tensors import Array, Checkpoint, Shape, Tensors
from portamento.tensors.distance import distances
from portamento.tensors.tensor import Rounded
from portamento.verification.originals import plain_name


@dataclass(frozen=True)
class Listed:
    name: str
    shape: Shape
    dtype: str
    role: Role


@dataclass(eq=False, repr=False)
class Inspection(Mapping[str, Array]):
    """What a checkpoint holds. It is also a mapping from each tensor's name to its values, read on demand."""

    _checkpoint: Checkpoint
    path: Path
    format: str
    tensors: list[Listed]
    components: list[Subtree]
    settings: dict[str, Any]
    family: str | None = None
    layout: str | None = None
    config: Any = None
    assumptions: list[Assumption] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    record: dict[str, Any] | None = None
    """The `portamento.json` of the folder, if it is a port."""

    def __getitem__(self, name: str) -> Array:
        return self._checkpoint[name].read()

    def __contains__(self, name: object) -> bool:
        return name in self._checkpoint

    def __iter__(self) -> Iterator[str]:
        return iter(self._checkpoint)

    def __len__(self) -> int:
        return len(self._checkpoint)

    def __repr__(self) -> str:
        return f"<{self.format} checkpoint {self.path.name}: {len(self)} tensors, family {self.family}>"


def open(
    source: Place,
    *,
    weights: Weights = None,
    adapter: Place | None = None,
    take: str | None = None,
    config: Place | None = None,
    vocab: Place | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Inspection:
    """Describe a checkpoint of any format. No weight is read until it is asked for, and no pickle is run.

    Args:
        source: A file, a folder, a Hub id, or your class as `FILE.py:NAME`, which is described by what it would save.
        weights: A checkpoint to load into your class.
        adapter: A PEFT adapter, as a folder or a Hub id, which is merged into the model.
        take: The prefix of the model's tensors, or `model` or `ema` to choose a set of weights.
        config: The model's config file, if it isn't beside the weights.
        vocab: A file of its labels.
        settings: What its files don't state, such as `{"heads": 16}`.

    Returns:
        What `portamento inspect` prints. It also maps each tensor's name to its values.

    Example:
        found = portamento.open("model.safetensors")
        print(found.family, found["lm_head.bias"].shape)
    """
    load_options = load_options_of(take, config, vocab, settings)
    peft = find_adapter(adapter)
    (given,) = with_classes([source], weights, load_options, adapter=peft)
    whole = checkpoint_of(given, weightless=True)
    chosen = with_adapter(take_from(whole, load_options), peft, load_options) if take or peft else None
    shown = chosen.checkpoint if chosen else whole
    role_of: Mapping[str, Role] = dict.fromkeys(shown, "model") if chosen or whole.format == CLASS else roles(whole)
    tensors = [Listed(name, tensor.shape, tensor.dtype.name, role_of[name]) for name, tensor in shown.items()]
    found = Inspection(shown, whole.path, whole.format, tensors, components(shown, role_of), whole.settings)
    found.notes += _quantised_notes(shown)
    if whole.format == CLASS:  # the files beside its code say nothing of it
        found.notes += notes_of(given)
        return found
    if missing := getattr(whole, "missing", ""):
        found.notes.append(f"{missing} is missing, so the weights can't be read and the program can't be run.")
    try:
        found.record = read_record(_folder_of(whole))
    except PortamentoError as error:
        found.notes.append(f"{error.problem}.")
    if whole:
        _recognise(found, whole, load_options, chosen)
    return found


def _quantised_notes(tensors: Checkpoint) -> list[str]:
    schemes = Counter(tensor.scheme for tensor in tensors.values() if isinstance(tensor, Rounded))
    if not schemes:
        return []
    stored = ", ".join(f"{count:,} as {scheme}" for scheme, count in schemes.most_common())
    return [f"Some tensors are stored in fewer bits ({stored}). Their dtypes and sizes here are those once unpacked."]


def _recognise(found: Inspection, whole: Checkpoint, load_options: LoadOptions, chosen: Source | None) -> None:
    """A model that `convert` would refuse is still described, along with the reason."""
    try:
        try:
            source = chosen or take_from(whole, load_options)
        except Undecided as choice:
            found.notes.append(f"{choice.problem}. {' '.join(choice.advice)}")
            source = take_from(whole, LoadOptions("model"))
        found.notes += (*source.plan.notes, *source.adapter_notes)
        if family := recognise(source.checkpoint):
            found.family = family.name_for(source.checkpoint)
            found.layout = family.layout_of(source.checkpoint)
            model = source.read(family, load_options)
            found.config, found.assumptions = model.config, list(model.assumptions)
            found.notes += [note for note in model.notes if note not in source.adapter_notes]
        elif isinstance(whole, JoinedGraphs) and (graphs := getattr(open_graph(whole, load_options), "model", None)):
            found.family, found.layout = graphs.family, graphs.layout
            found.config, found.assumptions = graphs.config, list(graphs.assumptions)
    except PortamentoError as error:
        if load_options.settings or load_options.config or load_options.vocab:
            raise
        found.notes.append(f"As it is, it can't be run: {error.problem}.")


@dataclass(frozen=True)
class Changed:
    name: str
    shapes: tuple[Shape, Shape]
    dtypes: tuple[str, str]
    changed: int | None
    """Elements that differ; None where the shapes do."""
    largest: float | None
    relative: float | None


@dataclass(frozen=True)
class Difference:
    equal: bool
    same: int
    only_in_a: list[str]
    only_in_b: list[str]
    changed: list[Changed]
    notes: list[str]


def _renamed_like(left: Checkpoint, right: Checkpoint) -> Tensors:
    """Core ML changes a name's dots, and adds a prefix for the wrapper and a suffix for the compression."""
    known = {plain_name(name): name for name in left if name not in right}
    prefixes = Counter(
        longer.removesuffix(shorter)
        for name in map(plain_name, right)
        for longer, shorter in ((max(name, own, key=len), min(own, name, key=len)) for own in known)
        if longer.endswith(f"_{shorter}")
    )
    prefix = next(iter(prefixes.most_common(1)), ("",))[0]
    renamed: Tensors = {}
    for name, tensor in right.items():
        plain = plain_name(name)
        twins = (known.pop(key) for key in (plain, prefix + plain, plain.removeprefix(prefix)) if key in known)
        renamed[name if name in left else next(twins, name)] = tensor
    return renamed


def _metadata_notes(a: Mapping[str, str], b: Mapping[str, str]) -> list[str]:
    keys = {
        "that differs": [key for key in a if key in b and a[key] != b[key]],
        "only in A": [key for key in a if key not in b],
        "only in B": [key for key in b if key not in a],
    }
    return [f"Metadata {how}: {some(sorted(found), 8)}." for how, found in keys.items() if found]


def _folder_of(whole: Checkpoint) -> Path:
    """Where a port's record would be."""
    folder = whole.path if whole.path.is_dir() else whole.path.parent
    return folder.parent if isinstance(whole, JoinedGraphs) and folder.name == SUBFOLDER else folder


def diff(
    a: Place, b: Place, *, weights: Weights = None, adapter: Place | None = None, take: str | None = None
) -> Difference:
    """Compare two checkpoints' model weights by name, shape, dtype and value. `adapter` is merged into `a`."""
    peft = find_adapter(adapter)
    given = with_classes([a, b], weights, LoadOptions(take), adapter=peft)
    wholes = checkpoint_of(given[0]), checkpoint_of(given[1])
    try:
        sources = [take_from(whole, LoadOptions(take, gaps_only=True)) for whole in wholes]
        if take and not weights and not any(source.altered for source in sources):
            take_from(wholes[0], LoadOptions(take))  # says that neither has the prefix
        left, right = (source.checkpoint for source in sources)
        # msgpack nests every name, so a first part such as `model.` passes for a wrapper there, and not elsewhere.
        if set(wholes[0]) == set(wholes[1]) and len(left) == len(right) == len(wholes[0]) and set(left) != set(right):
            left, right = wholes
    except Undecided:
        if peft:
            raise
        left, right = wholes
    notes = [
        f"{len(whole) - len(kept):,} tensors of {name} are not the model's, or not under --take, and were left out."
        for name, whole, kept in zip("AB", wholes, (left, right), strict=True)
        if len(kept) < len(whole)
    ]
    if peft:
        merged = with_adapter(sources[0], peft, LoadOptions(take, gaps_only=True))
        left = merged.checkpoint
        notes += merged.adapter_notes
    notes += notes_of(*given)
    notes += _metadata_notes(wholes[0].metadata, wholes[1].metadata)
    if "coreml" in (left.format, right.format):
        right = replace(right, tensors=_renamed_like(left, right))
    moved, changed = distances(left, right), []
    for name in (name for name in left if name in right):
        x, y, gap = left[name], right[name], moved.get(name)
        if gap is None or gap.changed or x.dtype != y.dtype:
            figures = (gap.changed, gap.largest, gap.relative) if gap else (None, None, None)
            changed.append(Changed(name, (x.shape, y.shape), (x.dtype.name, y.dtype.name), *figures))
    only = [name for name in left if name not in right], [name for name in right if name not in left]
    return Difference(not (changed or any(only)), len(left) - len(only[0]) - len(changed), *only, changed, notes)
