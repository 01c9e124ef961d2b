"""Without --state: tell a user whose port is evidently a step model."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np

from portamento.errors import PortamentoError
from portamento.model import Arrays, CannotRun, Runner
from portamento.verification.layers import Comparison
from portamento.verification.recording import OUTPUT, outputs_of
from portamento.verification.streaming.names import StepSignature, likely_outputs, named_after, named_like_a_state
from portamento.verification.timing import main_input


def _flags(pairs: dict[str, str]) -> str:
    return " ".join(f"--state {name}={output}" for name, output in pairs.items())


def _evident(inputs: Arrays, outputs: Arrays) -> dict[str, str]:
    """Inputs that come back as outputs, and are named as states are or after those outputs."""
    main = main_input(inputs, {})
    shapes = {name: values.shape for name, values in inputs.items() if name != main}
    pairs = likely_outputs(shapes, outputs, {})
    found = {name: output for name, output in pairs.items() if named_like_a_state(name) or named_after(name, output)}
    return found if len(found) < len(outputs) else {}


def step_hint(comparison: Comparison) -> Iterator[str]:
    run = next(iter(comparison.port_runs.values()))
    names = comparison.port.input_names(run.case.inputs)
    inputs = {names.get(name, name): values for name, values in run.case.inputs.items()}
    outputs = {name.removeprefix(OUTPUT): run.values[name] for name in outputs_of(run.values)}
    shaped = {name: np.broadcast_to(0, tensor.shape) for name, tensor in outputs.items()}
    if pairs := _evident(inputs, shaped):
        yield f"The port looks like a step model, and was run one call at a time. To run a stream, add {_flags(pairs)}."


@contextmanager
def suggesting_state(port: Runner) -> Iterator[None]:
    """Adds to the advice of an error, which a step model beside an offline one will have caused."""
    try:
        yield
    except PortamentoError as error:
        pairs = {} if isinstance(error, (MemoryError, OSError)) else _from_its_signature(port, error.problem)
        if pairs:
            error.advice += (f"The port looks like a step model. To run it chunk by chunk, add {_flags(pairs)}.",)
        raise


def _from_its_signature(port: Runner, problem: str) -> dict[str, str]:
    signature = StepSignature.of(port)
    declared = signature.declared
    zeros = {name: np.zeros([n or 1 for n in one.shape], one.dtype) for name, one in declared.items()}
    named = [name for name in list(declared)[1:] if named_like_a_state(name)]
    with suppress(CannotRun, PortamentoError):
        if len(zeros) > 1:
            return _evident(zeros, port.run(zeros))
    # Python names the arguments that a call lacks.
    lacking = [name for name in signature.names[1:] if repr(name) in problem]
    evident = len(lacking) > 1 or any(map(named_like_a_state, lacking))
    return dict.fromkeys(lacking if evident else named, "OUTPUT")
