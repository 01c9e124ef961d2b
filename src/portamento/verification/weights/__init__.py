"""Level 1: does the port hold the reference's weights?"""

from portamento.verification.weights.by_account import Accounted, check_account
from portamento.verification.weights.by_value import WeightsFound, check_by_value, layer_twins, link_weights

__all__ = ["Accounted", "WeightsFound", "check_account", "check_by_value", "layer_twins", "link_weights"]
