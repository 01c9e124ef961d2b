version: 1
description: NeMo's names to those of a hybrid whose joint has dropout
unmatched: keep
rules:
  - from: decoder.decoder_layers.0.{tensor}
    to: ctc_decoder.decoder_layers.0.{tensor}
    when: not transducer
  - from: joint.joint_net.1.{tensor}
    to: joint.joint_net.2.{tensor}
    when: not dropout
