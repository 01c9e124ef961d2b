version: 1
description: The DCAE and the vocoder of an ACE-Step training checkpoint, in one file
rules:
  - from: vae.{half:encoder|decoder}.{rest*}
    to: dcae.{half}.{rest*}
  - from: vae.vocoder.{rest*}
    to: vocoder.{rest*}
  - drop: "*"
    reason: not part of the audio codec
