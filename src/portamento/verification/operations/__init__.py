"""Where two models' operations part: on each side, the first whose result the other side has no equal of."""
