"""Which of the causes that fit one case is the one to name."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial

from portamento.model import Case
from portamento.verification.causes import CAUSES_IN_CODE, Cause
from portamento.verification.rewrites import GENERAL, PARTICULAR
from portamento.verification.rewrites.findings import findings, findings_in_a_row
from portamento.verification.suspect import Finding, Suspect

_MOST_OTHER_CASES, _MOST_IF_LARGE = 8, 2
_LARGE_BYTES = 2**26  # of one run's layers


class Explainer:
    def __init__(self, suspect: Suspect, cases: Sequence[Case]) -> None:
        self._suspect, self._cases = suspect, cases
        self.refuted: list[str] = []
        """Causes that fitted the case that failed, and not another."""

    def explain(self, causes: Sequence[Cause]) -> Finding | None:
        """A weight or a setting that mends the port comes first. Then a change to the code, then a formula."""
        by_value = self._first(self._tried(causes))
        if by_value and (by_value.mend or by_value.last) and not by_value.general:
            return by_value
        in_code = self._first(self._tried(CAUSES_IN_CODE))
        in_code = in_code or self._first(findings(self._suspect, PARTICULAR))
        if in_code and by_value and by_value.mend:
            # A table that code makes is in no checkpoint. A setting's own name says the most.
            return replace(by_value, cause=in_code.cause, fix=in_code.fix if by_value.mend.weights else by_value.fix)
        alone = in_code or by_value or self._first(findings(self._suspect, GENERAL))
        return alone or self._first(findings_in_a_row(self._suspect))

    def _tried(self, causes: Sequence[Cause]) -> Iterator[Finding]:
        suspect = self._suspect
        for cause in causes:
            suspect.last_success = None
            suspect.mend_shown_elsewhere = None
            if finding := cause(suspect):
                yield _with_its_proof(finding, cause, suspect)

    def _first(self, findings: Iterable[Finding]) -> Finding | None:
        return next(filter(self._stands, findings), None)

    @cached_property
    def _others(self) -> list[Suspect]:
        failed = self._suspect.failure.reference.case
        plain = [case for case in self._cases if not (case.outputs_only or case.items or case.earlier)]
        # The much longer input is left to the search that goes on after this fault: each experiment on it is slow.
        plain = [case for case in plain if not (case.extreme and case.variation == "length")]
        chosen = [case for case in plain if case is not failed and not case.reference_only]
        large = sum(tensor.nbytes for tensor in self._suspect.failure.reference.values.values()) > _LARGE_BYTES
        chosen = chosen[: _MOST_IF_LARGE if large or failed.outputs_only else _MOST_OTHER_CASES]
        return list(filter(None, map(self._suspect.on, chosen)))

    def _stands(self, finding: Finding) -> bool:
        for other in self._others:
            if finding.holds and not finding.holds(other) and not other.is_wrong_earlier():
                self.refuted.append(f"It looks like {finding.cause}, but not on {other.failure.reference.case.name}.")
                return False
        return True


def _with_its_proof(finding: Finding, cause: Cause, suspect: Suspect) -> Finding:
    if finding.holds:
        return finding
    if suspect.mend_shown_elsewhere:  # it is tried on the other cases when the search goes on
        return replace(finding, mend=suspect.mend_shown_elsewhere)
    success = suspect.last_success
    if success is None:
        return replace(finding, holds=partial(_is_found_again, cause, finding.cause))
    check = Suspect.mends if success.on_port else Suspect.reproduces
    holds = partial(check, overrides=success.overrides, loose=success.loose)
    return replace(finding, holds=holds, mend=success.overrides if success.on_port else None)


def _is_found_again(cause: Cause, name: str, suspect: Suspect) -> bool:
    again = cause(suspect) if suspect.views[-1].wrong else None
    return not suspect.views[-1].wrong or (again is not None and again.cause == name)
