"""The two layers have an attribute of one name, with different values."""

import re

from portamento.model import Overrides
from portamento.verification.suspect import Finding, Suspect

_CAUSES = {
    r"approximate|act|slope": "another activation",
    r"scal|gain|factor": "constant scale",
    r"offset": "constant offset",
}


def other_setting(suspect: Suspect) -> Finding | None:
    pair = suspect.culprit
    ours, theirs = suspect.reference.settings(pair.reference), suspect.port.settings(pair.port)
    for key in (key for key in ours if key in theirs and ours[key] != theirs[key] and key != "training"):
        if type(ours[key]) is type(theirs[key]) and suspect.mends(Overrides(settings={pair.port: {key: ours[key]}})):
            cause = next(
                (cause for pattern, cause in _CAUSES.items() if re.search(pattern, key)), f"another {key.strip('_')}"
            )
            evidence = f"The port has {key} = {theirs[key]!r}. With the reference's value the error goes."
            return Finding(cause, f"Set {key} to {ours[key]!r}.", evidence)
    return None
