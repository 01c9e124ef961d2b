"""For a model that writes token by token: hold its real runtime to the layers that agreed, and let it decode."""

from portamento.verification.decoding.stage import check_decoding

__all__ = ["check_decoding"]
