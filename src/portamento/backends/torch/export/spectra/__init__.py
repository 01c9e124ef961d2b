"""Complex numbers and Fourier transforms, as real operators that every converter has.

The model's calls are replaced while it is traced, so no exporter sees a complex tensor. That serves `torch.export` and
TorchScript alike, keeps each node's layer and source line, and keeps torch's own STFT from fixing a length.
"""

from portamento.backends.torch.export.spectra.constants import demote_complex_weights
from portamento.backends.torch.export.spectra.mode import RealOperators

__all__ = ["RealOperators", "demote_complex_weights"]
