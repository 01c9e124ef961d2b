"""Whether a wrong layer is an earlier fault's doing, or the same mistake again."""

from dataclasses import dataclass

from portamento.verification.operations.branch import CallSite, TapeBranch
from portamento.verification.operations.parting import Parting
from portamento.verification.suspect import Suspect


@dataclass(frozen=True)
class Mark:
    """What is kept of a parting once its tapes are let go."""

    sites: tuple[CallSite | None, CallSite | None]
    """Of the first unequal step of the reference and of the port."""
    code: tuple[object, ...] | None
    """Those steps' lines and arguments. None if a weight differs there, which no other layer shares."""

    @classmethod
    def of(cls, suspect: Suspect) -> "Mark":
        parting = suspect.parting
        # The steps of a layer that is right once it has the right input mark nothing.
        innocent = (suspect.victim.reference, suspect.victim.port) if suspect.right_when_fed else (None, None)
        sites: list[CallSite | None] = []
        for branch, right in zip((parting.reference, parting.port), innocent, strict=True):
            site = None if branch is None or branch.first is None else branch.sites[branch.first]
            sites.append(None if site is None or site.layer == right else site)
        branches = [branch for branch in (parting.reference, parting.port) if branch and branch.first is not None]
        in_code = branches and not any(map(_reads_another_weight, branches))
        return cls((sites[0], sites[1]), tuple(map(_code_of, branches)) if in_code else None)

    def reaches(self, parting: Parting) -> bool:
        """Its steps are among those that lead to this other wrong value."""
        return any(
            site is not None and branch is not None and any(branch.sites[index] == site for index in branch.unequal)
            for site, branch in zip(self.sites, (parting.reference, parting.port), strict=True)
        )


def _reads_another_weight(branch: TapeBranch) -> bool:
    assert branch.first is not None
    reads = branch.steps[branch.first].reads
    weights = [key for key in reads if key not in branch.makers and key not in branch.varying]
    return any(
        key in branch.tape.values and branch.tape.values[key].size > 1 and not branch.has_equal(key) for key in weights
    )


def _code_of(branch: TapeBranch) -> tuple[object, ...]:
    assert branch.first is not None
    operation = branch.steps[branch.first].operation
    place = None if operation.line is None else (operation.file, operation.line)
    return operation.name, place, str(operation.arguments)
