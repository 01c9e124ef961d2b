source: >-
  D-Robotics/rdk_doc, docs/07_Advanced_development/04_toolchain_development/intermediate/supported_op_list.md,
  the table of ONNX operators for the RDK X3
opsets: [10, 11]
ir_version: 7
batch: 128

# Operators that the BPU runs, within these limits. Past one, the node falls back to the Arm CPU.
operators:
  # The source allows 4,096 channels for a plain conv; 2,048 holds for every kind.
  Conv: {kernel: 7, channels_a_group: 2048, kernel_elements: 32768, dilation_power_of_two: true}
  ConvTranspose: {kernel: 14, channels: 2048}
  Gemm: {channels: 16384, any_rank: true}
  MatMul: {shared_second_input: true, any_rank: true}
  Add: {channels: 2048, broadcast: true}
  Mul: {channels: 2048, broadcast: true}
  Div: {channels: 2048, broadcast: true, no_constant_input: true}
  Concat: {channels: 2048}
  Sigmoid: {elements: 8192}
  Sqrt: {elements: 8192}
  Tanh: {elements: 8192}
  Cos: {elements: 8192}
  Split: {even_parts: true}
  AveragePool: {kernel: 7}
  MaxPool: {kernel: 64}
  GlobalAveragePool: {area: 8192}
  ReduceMean: {axes: [2, 3]}
  ArgMax: {channels: 64}
  LSTM: {any_rank: true}
  GlobalMaxPool: {}
  BatchNormalization: {}
  Clip: {}
  DepthToSpace: {}
  Dropout: {}
  Exp: {}
  LeakyRelu: {}
  PRelu: {}
  Pad: {}
  Pow: {}
  Reciprocal: {}
  Relu: {}
  Slice: {}

# Listed there as not yet available on the CPU either. Every other operator runs on the CPU.
unavailable: [BitShift, Compress, ConcatFromSequence, ConvInteger, Det, Einsum, Hardmax, If, IsInf, IsNaN, Loop,
  MatMulInteger, Mean, Mod, Multinomial, QLinearConv, QLinearMatMul, RandomNormal, RandomNormalLike]
