"""From --to and a source to the exporter that writes it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from portamento.errors import PortamentoError, suggest
from portamento.families import FAMILIES, LIBRARY, recognise
from portamento.families.family import Family
from portamento.model import LoadOptions
from portamento.recipes.adapters import refuse_lora
from portamento.sources.adapting import is_graph
from portamento.sources.source import Source, unknown_architecture
from portamento.targets.containers import CONTAINERS
from portamento.targets.runtimes import RUNTIMES
from portamento.targets.target import Target

# As whisper.cpp and MLX call them.
_SCHEME_NAMES = {"q8_0": "int8", "q5_0": "int5", "q4_0": "int4", "8": "int8", "4": "int4"}


@dataclass(frozen=True)
class Destination:
    """One value of --to."""

    name: str
    exporters: Mapping[str | None, Target]
    """By family. A container's is under None, and takes any tensors."""

    def can(self, ability: str) -> bool:
        return any(getattr(target, ability) for target in self.exporters.values())

    def family_for(self, source: Source, load_options: LoadOptions) -> Family | None:
        family = source.family(load_options, [name for name in self.exporters if name])
        # A class is written only for the library that has it.
        return (
            None if family is LIBRARY and LIBRARY.read(source.checkpoint, load_options).layout != self.name else family
        )

    def exporter_for(self, source: Source, load_options: LoadOptions) -> tuple[Family | None, Target]:
        if None in self.exporters:
            return None, self.exporters[None]
        family = self.family_for(source, load_options)
        if family is None:
            raise self._unsuited(source, load_options)
        return family, self.exporters[family.name]

    def _unsuited(self, source: Source, load_options: LoadOptions) -> PortamentoError:
        advice = [_suitable(source, load_options)]
        if recognise(source.checkpoint) is None:
            refuse_lora(source.checkpoint, source.whole.path)
        if LIBRARY.name in self.exporters:
            advice.insert(0, f"To write it for a class of {self.name}, give that class's config with --config FILE.")
        if family := recognise(source.checkpoint):
            name = family.name_for(source.checkpoint)
            return PortamentoError(f"--to {self.name} doesn't suit this {name} model", *advice)
        if source.family(load_options, [LIBRARY.name]):
            library = LIBRARY.read(source.checkpoint, load_options).layout
            return PortamentoError(
                f"--to {self.name} doesn't suit this model, whose config is one of {library}", *advice
            )
        return unknown_architecture(source.checkpoint, *advice)

    def check_flags(self, sharded: bool, quantize: str | None, streamed: bool) -> None:
        for flag, given, ability in (
            ("--shard-size", sharded, "shards"),
            ("--quantize", quantize, "schemes"),
            ("--chunk-size", streamed, "streams"),
        ):
            if given and not self.can(ability):
                able = [name for name, other in destinations().items() if other.can(ability)]
                raise PortamentoError(f"--to {self.name} doesn't take {flag}", f"These do: {', '.join(able)}.")


def scheme_of(quantize: str | None, target: Target) -> str:
    """What --quantize asks of this target. Empty if it wasn't given."""
    if not quantize:
        return ""
    spelled = quantize.strip().lower()
    scheme = _SCHEME_NAMES.get(spelled, spelled)
    if scheme in target.schemes:
        return scheme
    offered = " or ".join(f"--quantize {one}" for one in target.schemes)
    advice = f"Use {offered}." if offered else "For this model, leave it out."
    raise PortamentoError(f"--quantize {quantize} is not offered for --to {target.name}", advice)


def _exporters() -> Iterator[tuple[str | None, Target]]:
    yield from ((None, target) for target in CONTAINERS)
    yield from ((family.name, target) for family in FAMILIES.values() for target in family.exporters())


def destinations() -> dict[str, Destination]:
    """Containers, then libraries, then runtimes."""
    found: dict[str, dict[str | None, Target]] = {}
    for family, target in sorted(_exporters(), key=lambda one: one[1].runtime):
        found.setdefault(target.name, {})[family] = target
    for name in RUNTIMES:
        found.setdefault(name, {})
    return {name: Destination(name, exporters) for name, exporters in found.items()}


def is_one_file(to: str) -> bool:
    """Whether this value of --to writes a file, and not a folder, when it isn't sharded."""
    name = to.strip().lower()
    if name in RUNTIMES:
        return RUNTIMES[name].one_file
    return name in destinations() and destinations()[name].can("one_file")


def destination_of(to: str, source: Source, load_options: LoadOptions) -> Destination:
    known = destinations()
    if (found := known.get(to.strip().lower())) is None:
        raise PortamentoError(f"--to {to} is not a target", suggest(to, known), _suitable(source, load_options))
    return found


def exporting_family(source: Source, runtime: str, load_options: LoadOptions) -> Family | None:
    """The family that loads it for torch's exporter. None if a builder takes it, or if it can't be exported."""
    if is_graph(source.whole):
        return None
    builder = destinations()[runtime].family_for(source, load_options)
    if builder and not builder.is_beyond(source.checkpoint, load_options):
        return None
    family = source.family(load_options)
    if family is None or family is LIBRARY:
        return family
    exported = family.exported_as(source.checkpoint, load_options)
    return LIBRARY if exported == "class" else family if exported else None


def _suitable(source: Source, load_options: LoadOptions) -> str:
    names = [
        name
        for name, one in destinations().items()
        if None in one.exporters
        or one.family_for(source, load_options)
        or (name in RUNTIMES and exporting_family(source, name, load_options))
    ]
    return f"Targets that suit it: {', '.join(names)}."
