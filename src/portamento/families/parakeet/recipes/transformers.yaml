version: 1
description: transformers' names to NeMo's
unmatched: keep
rules:
  - {from: "encoder.subsampling.layers.{n}.{tensor}", to: "encoder.pre_encode.conv.{n}.{tensor}"}
  - {from: "encoder.subsampling.linear.{tensor}", to: "encoder.pre_encode.out.{tensor}"}
  - {from: "{block*}.self_attn.{part:q|k|v}_proj.{tensor}", to: "{block*}.self_attn.linear_{part}.{tensor}"}
  - {from: "{block*}.self_attn.o_proj.{tensor}", to: "{block*}.self_attn.linear_out.{tensor}"}
  - {from: "{block*}.self_attn.relative_k_proj.weight", to: "{block*}.self_attn.linear_pos.weight"}
  - {from: "{block*}.self_attn.bias_{term:u|v}", to: "{block*}.self_attn.pos_bias_{term}"}
  - {from: "{block*}.conv.norm.{tensor}", to: "{block*}.conv.batch_norm.{tensor}"}
  - {from: "ctc_head.{tensor}", to: "ctc_decoder.decoder_layers.0.{tensor}"}
  - {from: decoder.embedding.weight, to: decoder.prediction.embed.weight}
  - {from: "decoder.lstm.{tensor}", to: "decoder.prediction.dec_rnn.lstm.{tensor}"}
  - {from: "encoder_projector.{tensor}", to: "joint.enc.{tensor}"}
  - {from: "decoder.decoder_projector.{tensor}", to: "joint.pred.{tensor}"}
  - {from: "joint.head.{tensor}", to: "joint.joint_net.2.{tensor}"}
