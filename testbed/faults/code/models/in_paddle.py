"""The Conformer and the masker, ported by hand to Paddle."""

import paddle
from paddle import nn
from paddle.nn import functional as F


class Attend(nn.Layer):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(16, 16) for _ in range(3))
        self.lag = nn.Linear(16, 16, bias_attr=False)
        self.merge = nn.Linear(16, 16)
        self.content_bias = self.create_parameter([2, 1, 8])
        self.lag_bias = self.create_parameter([2, 1, 8])

    def forward(self, x, table, keep):
        batch, frames, _ = x.shape
        projected = self.q(x), self.k(x), self.v(x), self.lag(table)
        q, k, v, p = (part.reshape([0, 0, 2, 8]).transpose([0, 2, 1, 3]) for part in projected)
        by_content = paddle.matmul(q + self.content_bias, k, transpose_y=True)
        by_lag = paddle.matmul(q + self.lag_bias, p, transpose_y=True)
        padded = paddle.concat([paddle.zeros_like(by_lag[..., :1]), by_lag], -1)
        by_lag = padded.reshape([batch, 2, -1, frames])[:, :, 1:].reshape(by_lag.shape)
        logits = (by_content + by_lag[..., :frames]) * 8**-0.5
        logits = logits - 1e4 * (1 - keep[:, None, None])
        return self.merge(paddle.matmul(F.softmax(logits), v).transpose([0, 2, 1, 3]).flatten(2))


class Convolve(nn.Layer):
    def __init__(self):
        super().__init__()
        self.expand = nn.Conv1D(16, 32, 1)
        self.along_time = nn.Conv1D(16, 16, 5, groups=16)
        self.bn = nn.BatchNorm1D(16)
        self.project = nn.Conv1D(16, 16, 1)

    def forward(self, x, keep):
        signal, gate = paddle.chunk(self.expand(x.transpose([0, 2, 1])), 2, axis=1)
        x = signal * F.sigmoid(gate)
        x = F.pad(x * keep[:, None], [2, 2], data_format="NCL")
        return self.project(F.silu(self.bn(self.along_time(x)))).transpose([0, 2, 1])


class Cell(nn.Layer):
    def __init__(self):
        super().__init__()
        self.ln_a, self.ln_b, self.ln_c, self.ln_d = (nn.LayerNorm(16) for _ in range(4))
        self.attend = Attend()
        self.convolve = Convolve()
        self.ffn = nn.Sequential(nn.Linear(16, 36), nn.Silu(), nn.Linear(36, 16))

    def forward(self, x, table, keep):
        x = x + self.attend(self.ln_a(x), table, keep)
        x = x + self.convolve(self.ln_b(x), keep)
        x = x + self.ffn(self.ln_c(x)) / 2
        return self.ln_d(x)


class Labeller(nn.Layer):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(16, 11)

    def forward(self, x):
        return F.log_softmax(self.fc(x), axis=-1)


class Conformer(nn.Layer):
    def __init__(self):
        super().__init__()
        self.front = nn.Linear(12, 16)
        self.cells = nn.LayerList([Cell(), Cell()])
        self.labeller = Labeller()

    def forward(self, feats, lengths):
        frames = feats.shape[1]
        keep = (paddle.arange(frames) < lengths[:, None]).astype(feats.dtype)
        rates = paddle.to_tensor([10000.0 ** (-n / 8) for n in range(8)])
        angles = paddle.arange(frames - 1, -frames, -1).astype("float32")[:, None] * rates
        table = paddle.stack([angles.sin(), angles.cos()], -1).reshape([1, -1, 16]).astype(feats.dtype)
        x = self.front(feats)
        for cell in self.cells:
            x = cell(x, table, keep)
        return self.labeller(x), x


class Recurrence(nn.Layer):
    def __init__(self):
        super().__init__()
        self.w_x = nn.Linear(12, 30)
        self.w_rz = nn.Linear(10, 20)
        self.w_n = nn.Linear(10, 10)

    def forward(self, x):
        x = self.w_x(x)
        history = [paddle.zeros([x.shape[0], 10], x.dtype)]
        for t in range(x.shape[1]):
            h = history[-1]
            r, z = F.sigmoid(x[:, t, :20] + self.w_rz(h)).chunk(2, -1)
            n = paddle.tanh(x[:, t, 20:] + r * self.w_n(h))
            history.append(n + z * (h - n))
        return paddle.stack(history[1:], 1)


class Masker(nn.Layer):
    def __init__(self):
        super().__init__()
        self.rnn = Recurrence()
        self.gain = nn.Linear(10, 12)

    def forward(self, spectrogram):
        return spectrogram * F.sigmoid(self.gain(self.rnn(spectrogram)))
