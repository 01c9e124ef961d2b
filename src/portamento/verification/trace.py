"""A model's run, saved as one safetensors file, so that the other side can run anywhere else.

The first case's layers are stored under their own paths, beside `input/`, `output/`, `loss/` and `gradient/`.
Later cases have the same names below `case1/`, `case2/`, ... All else is JSON in the metadata.
"""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError

from portamento import extras
from portamento.errors import DamagedFile, PortamentoError, first_line
from portamento.formats import safetensors
from portamento.model import Assumption, FrontEnd, Layer, LoadedModel, Vocabulary
from portamento.model import Case
from portamento.verification.runs import Replay, Run
from portamento.tensors.size import Size
from portamento.tensors import Checkpoint, Held, Tensors

VERSION = 1
KEY = "portamento.trace"
INPUT = "input/"


class _StoredCase(BaseModel):
    name: str
    items: tuple[str, ...]
    derived: bool
    error: str
    inputs: list[str]
    values: list[str]
    """In the order that they were computed."""
    gradients: list[str]
    noise: dict[str, tuple[float, float]]


class _Header(BaseModel):
    version: int
    implementation: str
    stand_in: bool
    padding_caveat: str
    log_probabilities: bool
    layers: dict[str, Layer]
    cases: list[_StoredCase]
    constants: dict[str, Any]
    front_end: FrontEnd | None
    vocabulary: Vocabulary | None
    labelled: bool
    assumptions: tuple[Assumption, ...]
    libraries: dict[str, str]


def is_trace(checkpoint: Checkpoint) -> bool:
    return checkpoint.format == "safetensors" and KEY in checkpoint.settings


def _prefix(number: int) -> str:
    return f"case{number}/" if number else ""


def write_trace(path: Path, side: LoadedModel, takes: list[Run], constants: dict[str, Any]) -> None:
    # What the user gave comes first; a padded batch is run after its items, and may be that.
    takes = sorted(takes, key=lambda take: take.case.derived)
    tensors: Tensors = {}
    cases = []
    for number, take in enumerate(takes):
        inputs = {INPUT + name: Held(array) for name, array in take.case.inputs.items()}
        tensors |= {_prefix(number) + name: t for name, t in {**inputs, **take.values, **take.gradients}.items()}
        cases.append(
            _StoredCase(
                name=take.case.name,
                items=take.case.items,
                derived=take.case.derived,
                error=take.error,
                inputs=list(take.case.inputs),
                values=list(take.values),
                gradients=list(take.gradients),
                noise={name: (size.peak, size.rms) for name, size in take.noise.items()},
            )
        )
    header = _Header(
        version=VERSION,
        implementation=side.runner.description,
        stand_in=side.runner.stand_in,
        padding_caveat=side.runner.padding_caveat,
        log_probabilities=side.runner.log_probabilities,
        layers=dict(side.runner.layers),
        cases=cases,
        constants=constants,
        front_end=side.front_end,
        vocabulary=side.vocabulary,
        labelled=side.labelled,
        assumptions=side.assumptions,
        libraries=extras.versions(),
    )
    safetensors.write(path, tensors, {KEY: header.model_dump_json()})


def read_trace(checkpoint: Checkpoint) -> tuple[LoadedModel, dict[str, Any]]:
    """The trace as a side, and the arguments of the traced call that weren't arrays."""
    try:
        stored = TypeAdapter(dict[str, Any]).validate_json(checkpoint.settings[KEY])
        if stored["version"] != VERSION:
            raise PortamentoError(
                f"{checkpoint.path} is a trace of version {stored['version']}, and this Portamento reads {VERSION}",
                "Upgrade Portamento.",
            )
        header = _Header.model_validate(stored)
        takes = [_take(checkpoint, _prefix(number), case) for number, case in enumerate(header.cases)]
    except (KeyError, ValidationError) as error:
        raise DamagedFile(checkpoint.path, f"is not a whole trace ({first_line(error)})") from error
    runner = Replay(
        f"a trace of {header.implementation}", header.layers, sorted(takes, key=lambda t: bool(t.case.items))
    )
    runner.stand_in, runner.padding_caveat = header.stand_in, header.padding_caveat
    runner.log_probabilities = header.log_probabilities
    side = LoadedModel(runner, header.front_end, 1, header.vocabulary, header.labelled, header.assumptions)
    return side, header.constants


def _take(checkpoint: Checkpoint, prefix: str, stored: _StoredCase) -> Run:
    inputs = {name: checkpoint[prefix + INPUT + name].read() for name in stored.inputs}
    return Run(
        Case(stored.name, inputs, stored.items, stored.derived),
        {name: checkpoint[prefix + name] for name in stored.values},
        {name: Size(*size) for name, size in stored.noise.items()},
        stored.error,
        {name: checkpoint[prefix + name] for name in stored.gradients},
    )
