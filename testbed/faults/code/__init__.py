"""Wrong ports whose fault is a known line of code, written by a model that had not read the verifier.

`CASES` maps a name to a `Case`.
A layer is acceptable if it is the innermost module whose own code holds the fault. Where that is the model itself,
it is the layer or output that takes the wrong value first.
"""

from .cases import CASES

__all__ = ["CASES"]
