version: 1
description: parakeet-mlx's names and layouts to NeMo's. Its LSTM has one bias, the sum of NeMo's two.
unmatched: keep
rules:
  - from: encoder.pre_encode.conv.{n}.weight
    to: encoder.pre_encode.conv.{n}.weight
    transpose: [0, 3, 1, 2]
  - from: "{block*}.conv.{conv:pointwise_conv1|depthwise_conv|pointwise_conv2}.weight"
    to: "{block*}.conv.{conv}.weight"
    transpose: [0, 2, 1]
  - from: decoder.decoder_layers.0.weight
    to: ctc_decoder.decoder_layers.0.weight
    transpose: [0, 2, 1]
    when: not transducer
  - from: decoder.decoder_layers.0.bias
    to: ctc_decoder.decoder_layers.0.bias
    when: not transducer
  - from: ctc_decoder.decoder_layers.0.weight
    to: ctc_decoder.decoder_layers.0.weight
    transpose: [0, 2, 1]
    when: transducer
  - {from: "decoder.prediction.dec_rnn.lstm.{n}.Wx", to: "decoder.prediction.dec_rnn.lstm.weight_ih_l{n}"}
  - {from: "decoder.prediction.dec_rnn.lstm.{n}.Wh", to: "decoder.prediction.dec_rnn.lstm.weight_hh_l{n}"}
  - {from: "decoder.prediction.dec_rnn.lstm.{n}.bias", to: "decoder.prediction.dec_rnn.lstm.bias_ih_l{n}"}
