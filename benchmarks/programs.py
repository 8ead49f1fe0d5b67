"""The programs that are raced. Every contestant gets the same source."""

import numpy as np


def blend(a, b, c):
    return 2 * a + 3 * b - c * a


def black_scholes(price, strike, years):
    def cdf(d):
        k = 1 / (1 + 0.2316419 * np.abs(d))
        series = k * (0.31938153 + k * (-0.356563782 + k * (1.781477937 + k * (-1.821255978 + k * 1.330274429))))
        tail = 0.3989422804014327 * np.exp(-0.5 * d * d) * series
        return np.where(d > 0, 1 - tail, tail)

    spread = 0.3 * np.sqrt(years)
    d1 = (np.log(price / strike) + 0.065 * years) / spread
    discounted = strike * np.exp(-0.02 * years)
    call = price * cdf(d1) - discounted * cdf(d1 - spread)
    return call, call - price + discounted


def haversine(lat1, lon1, lat2, lon2):
    h = np.sin((lat2 - lat1) / 2) ** 2 + np.cos(lat1) * np.cos(lat2) * np.sin((lon2 - lon1) / 2) ** 2
    return 12742.0 * np.arcsin(np.sqrt(h))


def gelu(x):
    return 0.5 * x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x * x * x)))


def softmax(x):
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def layer_norm(x, gain, bias):
    return (x - x.mean(axis=-1, keepdims=True)) / np.sqrt(x.var(axis=-1, keepdims=True) + 1e-5) * gain + bias


def standardize(table):
    return (table - table.mean(axis=0)) / table.std(axis=0)


def log_likelihood(x, mu, sigma):
    return np.sum(-0.5 * ((x - mu) / sigma) ** 2 - np.log(sigma))


def nearest_centre(points, centres):
    return ((points[:, None, :] - centres[None, :, :]) ** 2).sum(axis=2).argmin(axis=1)


def gravity(position, mass):
    offset = position[None, :, :] - position[:, None, :]
    square = (offset**2).sum(axis=2) + 0.01
    return (offset * (mass / (square * np.sqrt(square)))[:, :, None]).sum(axis=1)


def softmax_of_ten(x):
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def batch_norm(x, gain):
    axes = (0, 2, 3)
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5) * gain[:, None, None]


def density(x, samples):
    return np.exp(-0.5 * ((x[:, None] - samples) / 0.3) ** 2).mean(axis=1)


def grey(image):
    return image[..., 0] * 0.299 + image[..., 1] * 0.587 + image[..., 2] * 0.114


def symmetrize(x):
    return 0.5 * (x + x.T)


def smooth(u):
    u = u.copy()
    for _ in range(50):
        u[1:-1, 1:-1] = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
    return u


def life(cells):
    for _ in range(10):
        rows = cells + np.roll(cells, 1, 0) + np.roll(cells, -1, 0)
        around = rows + np.roll(rows, 1, 1) + np.roll(rows, -1, 1) - cells
        cells = ((around == 3) | ((around == 2) & (cells == 1))).astype(np.int32)
    return cells


def small_residual(x, y):
    return np.sum((2.5 * np.exp(-1.3 * x) + 0.5 - y) ** 2)


def uniform(*shapes, low=0.1, high=1.0):
    return lambda rng: [rng.uniform(low, high, shape) for shape in shapes]


def normal32(*shapes):
    return lambda rng: [rng.standard_normal(shape, np.float32) for shape in shapes]


M = 1 << 20
ARGUMENTS = {
    blend: uniform(4 * M, 4 * M, 4 * M),
    black_scholes: uniform(M, M, M, low=0.5, high=2),
    haversine: uniform(M, M, M, M, low=-1.2, high=1.2),
    gelu: normal32((2048, 1024)),
    softmax: normal32((2048, 1000)),
    layer_norm: normal32((4096, 768), 768, 768),
    standardize: uniform((100_000, 30)),
    log_likelihood: uniform(2 * M, 2 * M, 2 * M),
    nearest_centre: normal32((20_000, 16), (32, 16)),
    gravity: uniform((1000, 3), 1000),
    softmax_of_ten: normal32((200_000, 10)),
    batch_norm: normal32((32, 64, 28, 28), 64),
    density: uniform(2000, 3000),
    grey: normal32((1080, 1920, 3)),
    symmetrize: normal32((1500, 1500)),
    smooth: uniform((600, 600)),
    life: lambda rng: [rng.integers(0, 2, (1000, 1000), np.int32)],
    small_residual: uniform(500, 500),
}

NUMEXPR = {
    blend: "2*a + 3*b - c*a",
    haversine: "12742.0*arcsin(sqrt(sin((lat2-lat1)/2)**2 + cos(lat1)*cos(lat2)*sin((lon2-lon1)/2)**2))",
}
