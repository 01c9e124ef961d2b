"""Find a step model's zero states, by running it for a few chunks."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import islice

import numpy as np

from portamento.errors import PortamentoError
from portamento.model import Arrays, CannotRun, Runner
from portamento.tensors import Shape
from portamento.verification.streaming.names import StepSignature
from portamento.verification.streaming.step import Chunk, StepModel

TRIAL_CHUNKS = 3
_ROOMY = 64  # frames, for a cache of free length that can't be empty


def start(
    runner: Runner,
    signature: StepSignature,
    step: StepModel,
    inputs: Arrays,
    feedback: Callable[[Arrays, Arrays], Mapping[str, str]],
) -> tuple[StepModel, list[Chunk]]:
    """The step with its zero states, and its first chunks. Raises CannotRun if it takes no such chunk.

    `step.zeros` are examples of states, and `step.state` names them all. `feedback` gets the states and the
    outputs of a first call, and says which output is which state.
    """
    errors = []
    for zeros in _first_guesses(signature, step, step.cutting.batch(inputs)):
        trial = replace(step, zeros=zeros)
        try:
            outputs = runner.run(trial.first_call(inputs))
        except CannotRun as error:
            errors.append(error)
            continue
        trial = replace(trial, state=feedback(zeros, outputs))
        _require_a_fit(signature, trial, outputs)
        return _settled(runner, signature, trial, inputs, outputs)
    raise errors[0]


def _first_guesses(signature: StepSignature, step: StepModel, batch: int) -> Iterator[Arrays]:
    """A free axis is the batch, or the length of a cache. The first of several is taken as the batch."""
    examples = {name: np.zeros_like(values) for name, values in step.zeros.items()}
    unknown = {name: signature.declared[name] for name in step.state if name in signature.declared}
    unknown = {name: declared for name, declared in unknown.items() if name not in examples}

    def shape_of(declared: tuple[int | None, ...], first: int, others: int) -> Shape:
        free = [axis for axis, length in enumerate(declared) if length is None]
        return tuple(length or (first if axis == free[0] else others) for axis, length in enumerate(declared))

    tried = []
    stream = signature.declared.get(step.names[step.cutting.main])
    any_batch = stream and any(
        n is None for axis, n in enumerate(stream.shape) if step.cutting.squeezed or axis != step.cutting.axis
    )
    likeliest = (batch, 0) if any_batch else (0, 0)
    for lengths in (likeliest, (batch, 0), (batch, batch), (0, 0), (batch, _ROOMY), (_ROOMY, _ROOMY)):
        shapes = {name: shape_of(declared.shape, *lengths) for name, declared in unknown.items()}
        if shapes not in tried:
            tried.append(shapes)
            yield examples | {name: np.zeros(shape, unknown[name].dtype) for name, shape in shapes.items()}


def _require_a_fit(signature: StepSignature, step: StepModel, outputs: Arrays) -> None:
    for name, output in step.state.items():
        returned = outputs[output].shape
        example = step.zeros[name].shape if name in step.zeros else returned
        differing = sum(a != b for a, b in zip(returned, example, strict=False))
        if not signature.fits(name, returned) or (
            not signature.declared and (len(returned) != len(example) or differing > 1)
        ):
            suited = [one for one, values in outputs.items() if values.shape == example]
            raise PortamentoError(
                f"{output} has the shape {returned}, and can't be fed back into {name}, whose shape is {example}",
                f"{suited[-1]} has that shape. Are two caches exchanged, in --state or in the model?" if suited else "",
                "" if suited else "Check the pairs in --state, and the length of the cache that the step keeps.",
            )


def _settled(
    runner: Runner, signature: StepSignature, step: StepModel, inputs: Arrays, outputs: Arrays
) -> tuple[StepModel, list[Chunk]]:
    """A cache that comes back longer starts empty, unless the step then gives fewer frames."""
    empty, full = dict(step.zeros), dict(step.zeros)
    for name, zeros in step.zeros.items():
        returned = outputs[step.state[name]].shape if name in step.state else zeros.shape
        if returned != zeros.shape and len(returned) == zeros.ndim:
            empty[name] = np.zeros(
                [a if a == b else 0 for a, b in zip(zeros.shape, returned, strict=True)], zeros.dtype
            )
            full[name] = np.zeros(returned, zeros.dtype)
    grown = any(empty[name] is not zeros for name, zeros in step.zeros.items())
    ran: list[tuple[StepModel, list[Chunk]]] = []
    errors = []
    for first in (empty, full) if grown else (empty,):
        trial = replace(step, zeros=first, batch_axes=_batch_axes(signature, first, step.cutting.batch(inputs)))
        try:
            ran.append((trial, list(islice(trial.run(runner, inputs), TRIAL_CHUNKS))))
        except CannotRun as error:
            errors.append(error)
    if not ran:
        raise errors[0]
    return next((one for one in ran if _steady(*one)), ran[0])


def _steady(step: StepModel, chunks: list[Chunk]) -> bool:
    results = [name for name in chunks[0].outputs if name not in step.state.values()]
    return all(chunks[0].outputs[name].shape == chunks[-1].outputs[name].shape for name in results)


def _batch_axes(signature: StepSignature, zeros: Arrays, batch: int) -> dict[str, int]:
    axes = {}
    for name in zeros.keys() & signature.declared.keys():
        lengths = zip(signature.declared[name].shape, zeros[name].shape, strict=False)
        if free := [axis for axis, (declared, length) in enumerate(lengths) if declared is None and length == batch]:
            axes[name] = free[0]
    return axes
