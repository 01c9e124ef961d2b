"""The spotter in Paddle, ported by hand, with two mistakes."""

import paddle
from paddle import nn
from paddle.nn import functional as F


class Spotter(nn.Layer):
    def __init__(self):
        super().__init__()
        self.filters = nn.Conv1D(1, 32, 400, stride=160, bias_attr=False)
        self.conv = nn.Conv1D(32, 48, 5)
        self.mix = nn.Linear(48, 48)
        self.head = nn.Linear(48, 10)

    def forward(self, audio):  # (batch, samples)
        power = self.filters(audio[:, None]) ** 2
        x = paddle.log(power + 1e-4)
        x = F.pad(x, [2, 2], mode="constant")
        x = F.relu(self.conv(x)).transpose([0, 2, 1])
        return self.head(F.relu(self.mix(x)))
