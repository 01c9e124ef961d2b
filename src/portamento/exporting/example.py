"""The inputs that a model is exported on."""

from portamento.errors import PortamentoError, some
from portamento.model import Arrays, CannotRun, LoadedModel
from portamento.verification.probe import Probe


def example_for(reference: LoadedModel, probe: Probe) -> Arrays:
    """The user's, or else the first that the model would be verified on."""
    example = probe.inputs
    if example is None:
        example = next(case for case in probe.cases(reference) if not case.derived).inputs
    try:
        reference.runner.run(example)
    except CannotRun as error:
        shapes = some((f"{name} {values.shape}" for name, values in example.items()), 8)
        raise PortamentoError(
            f"the model can't be run on its inputs ({shapes}): {error}", "Give inputs that its `forward` takes."
        ) from error
    return example
