"""From torch.export's graph to a program of coremltools', one operator at a time.

coremltools' own converters assume fixed shapes in many places, and add epsilons in some. Ours come first, and its own
take the operators that we have none for. A converter has the arguments that ATen gives its operator.
"""
