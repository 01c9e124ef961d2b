"""`match`: work out the recipe that turns one model's tensors into another's."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from portamento.backends.live import runner_for
from portamento.backends.modules import Harness, ModuleRunner
from portamento.errors import PortamentoError, some
from portamento.formats.guard import claim, guarded
from portamento.formats.reading import open_checkpoint
from portamento.formats.staging import check_output, write_text
from portamento.model import LoadOptions
from portamento.sources.classes import ClassArtifact, showing_tracebacks
from portamento.sources.named import Weights, notes_of, open_model, with_classes
from portamento.sources.probes import probe_of
from portamento.sources.source import Place, take_from
from portamento.sources.user_runner import UserRunner
from portamento.tensors import Tensors
from portamento.tensors.dtypes import is_float
from portamento.verification.compare import Options, compare
from portamento.verification.matching.by_value import match_values
from portamento.verification.matching.compress import recipe_of
from portamento.verification.matching.fused import with_fused
from portamento.verification.matching.twin import match_twin
from portamento.verification.probe import Probe
from portamento.verification.verdict import Verdict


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
    notes: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return self.passed


def _open(
    given: Any, load_options: LoadOptions, probe: Probe
) -> tuple[Tensors, ModuleRunner | UserRunner | None, tuple[Path, ...]]:
    if isinstance(given, ClassArtifact):
        return given.checkpoint(aliases=not load_options.gaps_only).tensors, given.runner(), given.files
    if isinstance(given, (str, os.PathLike)):
        source = take_from(open_checkpoint(given), load_options)
        return source.plan.tensors, None, (source.whole.path, *source.whole.files)
    runner = runner_for(given, Harness(constants=probe.constants))
    return runner.weights(), runner, ()


@guarded()
def match(
    a: Any,
    b: Any,
    output: Place | None = None,
    inputs: Any = None,
    *,
    force: bool = False,
    weights: Weights = None,
    take: str | None = None,
) -> Matching:
    """Work out the recipe that turns `a` into `b`.

    With the same weights on both sides, tensors are matched by value. If `b` is a live, untrained twin of a live
    `a`, its layers are matched by running both; `b` is then loaded with the weights, and verified.

    Args:
        a: A checkpoint, a live model, or your class as `FILE.py:NAME` or `MODULE:NAME`.
        b: The same.
        output: Where to write the recipe, as YAML.
        inputs: What to run an untrained twin on: a tuple or a dict of the network's inputs, or a file of them.
        force: Replace an `output` that exists.
        weights: A checkpoint to load into the first class, or a pair of them.
        take: The prefix of the model's tensors.

    Example:
        found = portamento.match("model.pt", "model.pdparams", "recipe.yaml")
        print(found.passed, found.unfilled)
    """
    if output is not None:
        claim(Path(output))
    probe, load_options = probe_of(None, None, inputs, None, False), LoadOptions(take)
    a, b = with_classes([a, b], weights, load_options, probe, share=False)
    (in_a, first, a_files), (in_b, second, b_files) = (
        _open(a, load_options, probe),
        _open(b, load_options.for_port(), probe),
    )
    if output is not None:
        check_output(Path(output), [*a_files, *b_files], force)
    mapped, method = with_fused(match_values(in_a, in_b), in_a, in_b), "value"
    # Untrained layers share their ones and zeros, and both sides may compute the same tables.
    telling = [name for name, tensor in in_b.items() if is_float(tensor.dtype) and tensor.size > 1]
    telling = [name for name in telling if first and second and np.ptp(in_b[name].read())]
    if first and second and 2 * len(mapped.targets.intersection(telling)) <= len(telling):
        with showing_tracebacks(a, b):
            mapped, method = match_twin(first, second, probe.inputs, mapped), "order"
        # A class's checkpoint lacks the buffers that it computes for itself.
        mapped.links = [
            link for link in mapped.links if set(link.sources) <= set(in_a) and set(link.targets) <= set(in_b)
        ]
    if not mapped.links:
        raise PortamentoError(
            "no tensor of A has its values in B, so they are not two saves of one model",
            "For a trained model and its untrained twin, name both classes, and give --weights and --inputs.",
        )
    used, filled = mapped.sources, mapped.targets
    unused, unfilled = [name for name in in_a if name not in used], [name for name in in_b if name not in filled]
    recipe = recipe_of(mapped.links, dict.fromkeys(unused, "no twin was found for it"), f"Matched by {method}")
    planned = recipe.apply(in_a, strict=True).tensors
    assert set(planned) == filled
    remarks = [f"Ambiguous: {line}" for line in mapped.ambiguous]
    if unfilled:
        remarks.append(f"Not filled: {some(unfilled, 20)}")
    text = recipe.as_yaml(remarks)
    learned = [name for name in unfilled if is_float(in_b[name].dtype)]
    result = Matching(not learned, method, text, len(recipe.rules), len(filled), mapped.ambiguous, unused, unfilled)
    if first and second and method == "order":
        second.load({name: tensor.read() for name, tensor in planned.items()})
        if isinstance(b, ClassArtifact):
            b.notes = ()  # of weights that it no longer has
    result.notes = notes_of(a, b)
    if first and second and probe.inputs is not None:
        twins = open_model(a, load_options, probe), open_model(b, load_options, probe)
        with showing_tracebacks(*twins):
            result.verdict = compare(*twins, probe, Options(evaluate=True))
        result.passed = result.passed and bool(result.verdict)
    if output is not None:
        result.output = Path(output)
        write_text(result.output, text)
    return result
