"""Find the values that a lossy port's weights were rounded from, so that its rounding can be taken out.

Whatever proposes a candidate, it is accepted only if each of its elements could have been rounded to the stored one.
So a restored weight is still the port's own: a transposed or rescaled one stays so, and its layer shows it.
"""

from portamento.verification.originals.bounds import dithered, rounds_to
from portamento.verification.originals.names import plain_name
from portamento.verification.originals.search import Originals, find_originals

__all__ = ["Originals", "dithered", "find_originals", "plain_name", "rounds_to"]
