"""What surrounds Whisper's network, in the same terms for every layout."""

from dataclasses import asdict

from portamento.families.whisper.config import Config
from portamento.model import Setting


def settings_of(config: Config) -> dict[str, Setting]:
    return {name: Setting("input", value) for name, value in asdict(config.features).items()}
