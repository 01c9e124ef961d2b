"""Write the port again with its faults mended."""

from dataclasses import dataclass
from pathlib import Path

from portamento.model import Artifact, LoadOptions
from portamento.verification.compare import Options
from portamento.verification.probe import Probe
from portamento.verification.verdict import Verdict


@dataclass(frozen=True)
class Mending:
    output: Path
    force: bool
    reference: Artifact
    port: Artifact
    load_options: LoadOptions

    def write(self, verdict: Verdict, probe: Probe, options: Options) -> None:
        raise NotImplementedError
