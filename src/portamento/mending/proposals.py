"""What to try on a draft that fails: first what causes have shown, and then what the reference has."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

from portamento.mending import strays
from portamento.mending.config_keys import shown_wrong, usual_values
from portamento.mending.draft import Draft, by_layer
from portamento.mending.edits import Remedy, Unwritable
from portamento.mending.settings import differing_settings, unmatched_config
from portamento.mending.weights import reference_weights
from portamento.model import Artifact, Divergence, Overrides, Runner
from portamento.verification.compare import Options
from portamento.verification.probe import Probe
from portamento.verification.verdict import Verdict

Batch = list[Remedy]
"""To be tried at once."""

_MOST_SINGLES = 12  # each costs a verification


@dataclass
class Proposals:
    reference: Artifact
    draft: Draft
    verdict: Verdict
    probe: Probe
    options: Options
    obstacles: list[str]
    """It adds the reason for each mend that can't be written."""

    @cached_property
    def _runners(self) -> tuple[Runner, Runner]:
        devices = self.probe.devices
        return self.reference.load(devices[0]).runner, self.draft.artifact.load(devices[1]).runner

    @contextmanager
    def _unless_unwritable(self) -> Iterator[None]:
        try:
            yield
        except Unwritable as obstacle:
            self.obstacles.append(str(obstacle))

    def _batch(self, mends: list[Overrides], layer: str = "") -> Batch:
        remedies = []
        for mend in mends:
            with self._unless_unwritable():
                remedies.append(self.draft.remedy(mend, layer))
        return list(filter(None, remedies))

    def proven(self, apart: bool) -> Batch:
        """With `apart`, a weight that several layers share is changed only for the faulty one."""
        mends = self.verdict._mends
        faults = [fault for fault in self.verdict.divergences if fault in mends]
        return [remedy for one in faults for remedy in self._batch([mends[one]], one.port_layer if apart else "")]

    def guesses(self) -> Iterator[Batch]:
        """The likeliest and least intrusive first. A layer with two faults is right only with both mends."""
        draft, verdict = self.draft, self.verdict
        settings, config = [], {}
        if draft.holds_settings:
            settings = differing_settings(self.reference, draft.artifact, draft.folder)
            config = unmatched_config(self.reference, draft.artifact, draft.folder)
        yield settings
        yield from ([remedy] for remedy in shown_wrong(config, self._runners[1], verdict))
        accounted: Batch = []
        with self._unless_unwritable():
            accounted = list(filter(None, draft.accounted(self.reference)))
        if accounted:
            yield from (accounted, settings + accounted)
        # Before the layer's tensors are copied whole, which would leave their gates in another order.
        cells = self._batch([Overrides(weights=cell) for cell in strays.recurrent_cells(*self._runners)])
        yield cells
        for fault in verdict.divergences:
            yield from self._in_the_layer(fault, settings)
        yield from ([remedy] for remedy in settings)
        if not accounted:
            yield from self._anywhere(settings + cells)
        yield from ([remedy] for remedy in usual_values(config, verdict))

    def _in_the_layer(self, fault: Divergence, settings: Batch) -> Iterator[Batch]:
        pairs = {row.name: row.port_name for row in self.verdict.layers}
        layer = fault.port_layer or pairs.get(fault.layer, fault.layer)
        in_nodes: Batch = []
        with self._unless_unwritable():
            for remedy in filter(
                None, self.draft.guesses(self.reference, fault, self.verdict, self.probe, self.options)
            ):
                in_nodes.append(remedy)
                yield [remedy]
        for weights in reference_weights(*self._runners, fault, layer):
            if batch := self._batch([Overrides(weights=weights)], layer):
                yield from (batch, batch + settings, batch + in_nodes[:1])

    def _anywhere(self, others: Batch) -> Iterator[Batch]:
        named = self._batch([Overrides(weights=layer) for layer in by_layer(strays.namesakes(*self._runners))])
        yield from (named, others + named)
        yield from ([remedy] for remedy in named[:_MOST_SINGLES])
        for weights in islice(strays.twinless(*self._runners), _MOST_SINGLES):
            yield self._batch([Overrides(weights=weights)])
