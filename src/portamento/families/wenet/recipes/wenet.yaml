version: 1
description: WeNet's names, which are the canonical ones
rules:
  - drop: "*.{layer:concat_linear|concat_linear1|concat_linear2}.{tensor}"
    reason: never used, since concat_after is off
  - drop: "*.pe"
    reason: the sinusoid table is worked out from its formula
  - keep: "{part:encoder|decoder|ctc}.*"
