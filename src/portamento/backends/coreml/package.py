"""What both routes hand to coremltools, and how its result is stored."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import coremltools as ct
import numpy as np

from portamento.backends.coreml.options import LENGTH_OPTIONS, Bounded, ios_of
from portamento.backends.export import BATCH, Exportable, Written
from portamento.errors import some
from portamento.formats.coreml.program import RESERVED_SUFFIX, ROUTE
from portamento.formats.scratch import Scratch

# The others fuse layers, and on the way some change an epsilon, a gelu or a clip. Core ML's compiler fuses for itself.
_PASSES = (
    "lower_complex_dialect_ops",
    "const_elimination",
    "loop_invariant_elimination",
    "guard_negative_gather_indices",
    "expand_dynamic_linear",
    "const_elimination",
    "dead_code_elimination",
    "sanitize_input_output_names",
    "dedup_op_and_var_names",
)


def target_of(exportable: Exportable) -> Any:
    return ct.target[f"iOS{ios_of(exportable.options)}"]


def input_types(exportable: Exportable, axes: Sequence[Bounded]) -> list[Any]:
    """Core ML takes float32 and int32, with at least one axis."""
    ranges = {one.axis.name: ct.RangeDim(one.axis.least, one.axis.most, one.default) for one in axes}
    types = []
    for name, values in exportable.inputs.items():
        shape: Any = list(values.shape or (1,))
        for one in (one for one in axes if name in one.axis.places):
            at = one.axis.places[name]
            if len(one.choices) > 1:
                listed = {length: [*shape[:at], length, *shape[at + 1 :]] for length in one.choices}
                shape = ct.EnumeratedShapes(list(listed.values()), listed[one.default])
            else:
                shape[at] = one.default if one.axis.least == one.axis.most else ranges[one.axis.name]
        types.append(ct.TensorType(name, shape, np.int32 if values.dtype.kind in "biu" else np.float32))
    return types


def _notes(exportable: Exportable, axes: Sequence[Bounded], description: Any) -> list[str]:
    notes = []
    if narrowed := [name for name, values in exportable.inputs.items() if values.dtype.kind in "biu"]:
        notes.append(f"Core ML takes {some(narrowed)} as int32.")
    if scalars := [name for name, values in exportable.inputs.items() if not values.ndim]:
        notes.append(f"Core ML has no input without an axis, so it takes {some(scalars)} with the shape (1,).")
    names = [feature.name for feature in (*description.input, *description.output)]
    if changed := [name for name in names if name.endswith(RESERVED_SUFFIX)]:
        notes.append(f"Core ML keeps some names for itself, so the program has {some(changed)}.")
    for one in (one for one in axes if one.choices):
        notes.append(f"It takes only these numbers of {one.axis.name}: {some(one.choices, 8)}.")
    idle = [key for key in LENGTH_OPTIONS if key in exportable.options]
    if idle and all(one.axis.name == BATCH for one in axes):
        notes.append(f"Its length is fixed, so --option {some(idle)} had no effect.")
    return notes


def write(
    source: Any, inputs: Sequence[Any], exportable: Exportable, axes: Sequence[Bounded], route: str, path: Path
) -> Written:
    """`source` is a traced module, or a program of MIL whose outputs have their names."""
    named = (
        None if isinstance(source, ct.converters.mil.Program) else [ct.TensorType(one) for one in exportable.outputs]
    )
    model = ct.convert(
        source,
        inputs=list(inputs),
        outputs=named,
        minimum_deployment_target=target_of(exportable),
        compute_precision=ct.precision.FLOAT32,
        pass_pipeline=ct.PassPipeline([f"common::{name}" for name in _PASSES]),
        skip_model_load=True,
    )
    model.user_defined_metadata.update({**exportable.metadata, ROUTE: route})
    with Scratch() as folder:
        saved = Path(folder, "model.mlpackage")  # coremltools takes no other ending
        model.save(str(saved))
        shutil.move(saved, path)
    return Written(tuple(one.axis for one in axes), tuple(_notes(exportable, axes, model.get_spec().description)))
