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
    reference, port = suspect.reference.settings(pair.reference), suspect.port.settings(pair.port)
    for key in (key for key in reference if key in port and reference[key] != port[key] and key != "training"):
        if type(reference[key]) is type(port[key]) and suspect.mends(
            Overrides(settings={pair.port: {key: reference[key]}})
        ):
            cause = next(
                (cause for pattern, cause in _CAUSES.items() if re.search(pattern, key)), f"another {key.strip('_')}"
            )
            evidence = f"The port has {key} = {port[key]!r}. With the reference's value the error goes."
            return Finding(cause, f"Set {key} to {reference[key]!r}.", evidence, general=True)
    return None
