"""`match`: work out the recipe that turns one model's tensors into another's."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from portamento.api.foreign import check_sides, evaluated
from portamento.sources.probes import Probe, probe_of
from portamento.sources.source import Place, take_from
from portamento.errors import PortamentoError, some
from portamento.formats.reading import open_checkpoint
from portamento.formats.staging import check_output, write_text
from portamento.model import CannotRun, LoadOptions, LoadedModel
from portamento.verification.matching.by_order import match_order
from portamento.verification.matching.by_value import match_values
from portamento.verification.matching.compress import recipe_of
from portamento.verification.matching.links import Link, Mapped
from portamento.verification.verdict import Verdict
from portamento.verification.compare import Checks
from portamento.backends.live import runner_for
from portamento.backends.modules import Harness, ModuleRunner
from portamento.tensors import Tensors
from portamento.tensors.dtypes import is_float


@dataclass
class Matching:
    passed: bool
    """Every tensor of B is filled; and for a twin, it then verified."""
    method: str
    """`value` or `order`."""
    recipe: str
    """As YAML."""
    rules: int
    matched: int
    ambiguous: list[str]
    unused: list[str]
    """Tensors of A that B has no use for. The recipe drops them."""
    unfilled: list[str]
    """Tensors of B that nothing in A gives."""
    output: Path | None = None
    verdict: Verdict | None = field(default=None, repr=False)

    def __bool__(self) -> bool:
        return self.passed


def _open(given: Any, load_options: LoadOptions, probe: Probe) -> tuple[Tensors, ModuleRunner | None, tuple[Path, ...]]:
    if isinstance(given, (str, os.PathLike)):
        source = take_from(open_checkpoint(given), load_options)
        return source.plan.tensors, None, (source.whole.path, *source.whole.files)
    runner = runner_for(given, Harness(constants=probe.constants))
    return runner.weights(), runner, ()


def _by_order(a: ModuleRunner, b: ModuleRunner, probe: Probe, by_value: Mapped) -> Mapped:
    if probe.inputs is None:
        raise PortamentoError(
            "the two models have different values, so their layers have to be matched by running them",
            "Give inputs=(x, ...).",
        )
    try:
        mapped = match_order(evaluated(LoadedModel(a)).runner, evaluated(LoadedModel(b)).runner, probe.inputs)
    except CannotRun as error:
        raise PortamentoError(
            f"both models must run on the inputs, and one raised {error}", "Check the inputs."
        ) from error
    used, filled, ours, theirs = mapped.sources, mapped.targets, a.weights(), b.weights()
    # What is left is not learned: tables that both sides compute, and counters.
    mapped.links += [
        link for link in by_value.links if used.isdisjoint(link.sources) and filled.isdisjoint(link.targets)
    ]
    used, filled = mapped.sources, mapped.targets
    counters = [
        [n for n, t in side.items() if n not in done and not is_float(t.dtype)]
        for side, done in ((ours, used), (theirs, filled))
    ]
    if [ours[name].shape for name in counters[0]] == [theirs[name].shape for name in counters[1]]:
        mapped.links += [Link((source,), (target,)) for source, target in zip(*counters, strict=True)]
    return mapped


def match(
    a: Any, b: Any, output: Place | None = None, inputs: Any = None, *, force: bool = False, take: str | None = None
) -> Matching:
    """Work out the recipe that turns `a` into `b`, each a checkpoint or a live model.

    With the same weights on both sides, tensors are matched by value. If `b` is a live, untrained twin of a live
    `a`, its layers are matched by running both on `inputs`; `b` is then loaded with the weights, and verified.
    """
    probe, load_options = probe_of(None, None, inputs, None, False), LoadOptions(take)
    (ours, first, our_files), (theirs, second, their_files) = (
        _open(a, load_options, probe),
        _open(b, load_options.for_port(), probe),
    )
    if output is not None:
        check_output(Path(output), [*our_files, *their_files], force)
    mapped, method = match_values(ours, theirs), "value"
    # Untrained layers share their ones and zeros, and both sides may compute the same tables.
    telling = [name for name, tensor in theirs.items() if is_float(tensor.dtype) and tensor.size > 1]
    telling = [name for name in telling if first and second and np.ptp(theirs[name].read())]
    if first and second and 2 * len(mapped.targets.intersection(telling)) <= len(telling):
        mapped, method = _by_order(first, second, probe, mapped), "order"
    if not mapped.links:
        raise PortamentoError(
            "no tensor of A has its values in B, so they are not two saves of one model",
            "For a trained model and its untrained twin, call portamento.match(model, twin, inputs=(x,)) in Python.",
        )
    used, filled = mapped.sources, mapped.targets
    unused, unfilled = [name for name in ours if name not in used], [name for name in theirs if name not in filled]
    recipe = recipe_of(mapped.links, dict.fromkeys(unused, "no twin was found for it"), f"Matched by {method}")
    planned = recipe.apply(ours, strict=True).tensors
    assert set(planned) == filled
    remarks = [f"Ambiguous: {line}" for line in mapped.ambiguous] + [f"Not filled: {some(unfilled, 20)}"] * bool(
        unfilled
    )
    text = "".join(f"# {' '.join(line.splitlines())}\n" for line in remarks) + recipe.as_yaml()
    learned = [name for name in unfilled if is_float(theirs[name].dtype)]
    result = Matching(not learned, method, text, len(recipe.rules), len(filled), mapped.ambiguous, unused, unfilled)
    if first and second and method == "order":
        second.load({name: tensor.read() for name, tensor in planned.items()})
    if first and second and probe.inputs is not None:
        result.verdict = Verdict()
        check_sides(result.verdict, evaluated(LoadedModel(first)), evaluated(LoadedModel(second)), probe, Checks(), None)
        result.verdict.conclude()
        result.passed = result.passed and bool(result.verdict)
    if output is not None:
        result.output = Path(output)
        write_text(result.output, text)
    return result
