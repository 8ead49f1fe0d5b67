"""Generate the math library's coefficients: `python tools/fit_polynomials.py` rewrites the module.

Each polynomial is the weighted minimax fit that Remez's exchange finds on a fixed grid. All arithmetic is
mpmath's, so the output is the same on every machine.
"""

from __future__ import annotations

import functools
import itertools
import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from mpmath import mp  # type: ignore[import-untyped]

Real: TypeAlias = Any

OUTPUT = Path(__file__).parent.parent / "src/fusewright/kernel/math/coefficients.py"
PRECISION = {32: 24, 64: 53}
GRID_POINTS = 600

mp.prec = 256


@dataclass(frozen=True)
class Fit:
    """A polynomial P for each float width, which minimizes the largest `abs(weight * (P - function))`.

    The weight turns an error of P into the relative error of the result that P is part of.
    """

    name: str
    meaning: str
    function: Callable[[Real], Real]
    weight: Callable[[Real], Real]
    terms: dict[int, int]
    interval: tuple[Real, Real]
    float32_interval: tuple[Real, Real] | None = None

    def lines(self) -> Iterator[str]:
        yield f"# {self.meaning}"
        yield f"{self.name}: Table = {{"
        for width, terms in self.terms.items():
            interval = self.float32_interval if width == 32 and self.float32_interval else self.interval
            coefficients, error = remez(self.function, self.weight, interval, terms)
            rounded = [round_to(coefficient, PRECISION[width]) for coefficient in coefficients]
            yield from row(width, rounded, f"error 2**{float(mp.log(error, 2)):.1f}")
        yield "}"


@dataclass(frozen=True)
class Split:
    """A positive constant as a sum of positive floats.

    For each float width, `spare_bits` lists how many trailing zeros each part but the last has. A whole number of
    that many bits multiplies the part exactly.
    """

    name: str
    meaning: str
    number: Real
    spare_bits: dict[int, tuple[int, ...]]

    def lines(self) -> Iterator[str]:
        yield f"# {self.meaning}"
        yield f"{self.name}: Table = {{"
        for width, spares in self.spare_bits.items():
            parts: list[Real] = []
            for spare in spares:
                parts.append(round_to(self.number - sum(parts), PRECISION[width] - spare, rounding="d"))
            parts.append(round_to(self.number - sum(parts), PRECISION[width]))
            yield from row(width, parts, f"spare bits: {', '.join(map(str, (*spares, 0)))}")
        yield "}"


@dataclass(frozen=True)
class Bits:
    """The first `count` bits of a constant between 0 and 1, as one integer."""

    name: str
    meaning: str
    number: Callable[[], Real]
    count: int

    def lines(self) -> Iterator[str]:
        with mp.workprec(self.count + 64):
            digits = f"{int(mp.ldexp(self.number(), self.count)):x}"
        yield f"# {self.meaning}, times 2**{self.name}_BITS and rounded down"
        yield f"{self.name}_BITS = {self.count}"
        yield f"{self.name} = int("
        yield "\n".join(f'    "{line}"' for line in textwrap.wrap(digits, 96)) + ","
        yield "    16,"
        yield ")"


def round_to(number: Real, bits: int, rounding: str = "n") -> Real:
    return mp.fadd(number, 0, prec=bits, rounding=rounding)


def row(width: int, numbers: Sequence[Real], remark: str) -> Iterator[str]:
    if len(line := f"    {width}: {tuple(map(float, numbers))},  # {remark}") <= 120:
        yield line
        return
    yield f"    {width}: (  # {remark}"
    for start in range(0, len(numbers), 4):
        yield "        " + " ".join(f"{float(number)!r}," for number in numbers[start : start + 4])
    yield "    ),"


def remez(
    function: Callable[[Real], Real], weight: Callable[[Real], Real], interval: tuple[Real, Real], terms: int
) -> tuple[list[Real], Real]:
    """The best coefficients, lowest degree first, and their largest weighted error."""
    low, high = map(mp.mpf, interval)
    # Chebyshev nodes leave out the ends and the middle, where many of the functions are 0/0.
    grid = [low + (high - low) * mp.sinpi(mp.mpf(2 * i + 1) / (4 * GRID_POINTS)) ** 2 for i in range(GRID_POINTS)]
    values, weights = [function(x) for x in grid], [abs(weight(x)) for x in grid]
    reference = [(4 * k + 1) * GRID_POINTS // (4 * terms + 4) for k in range(terms + 1)]
    while True:
        system = [[grid[i] ** n for n in range(terms)] + [(-1) ** k / weights[i]] for k, i in enumerate(reference)]
        *coefficients, level = mp.lu_solve(system, [values[i] for i in reference])
        errors = [w * (horner(coefficients, x) - y) for x, y, w in zip(grid, values, weights, strict=True)]
        worst = max(map(abs, errors))
        if worst < 1.001 * abs(level):
            return coefficients, worst
        reference = alternating_peaks(errors, terms + 1)


def alternating_peaks(errors: Sequence[Real], count: int) -> list[int]:
    """The positions of `count` extremes that alternate in sign and include the largest."""
    runs = itertools.groupby(range(len(errors)), key=lambda i: errors[i] > 0)
    peaks = [max(run, key=lambda i: abs(errors[i])) for _, run in runs]
    while len(peaks) > count:
        peaks.pop(0 if abs(errors[peaks[0]]) < abs(errors[peaks[-1]]) else -1)
    return peaks


def horner(coefficients: list[Real], x: Real) -> Real:
    return functools.reduce(lambda total, coefficient: total * x + coefficient, reversed(coefficients))


def odd_fit(name: str, function: Callable[[Real], Real], reach: Real, terms: dict[int, int]) -> Fit:
    """The fit for a function that starts as x + c*x**3."""

    def ratio(z: Real) -> Real:
        return function(mp.sqrt(z)) / mp.sqrt(z)

    meaning = f"{name.lower().partition('_')[0]}(x) = x + x**3 * P(x**2) for |x| <= {float(reach):.3g}"
    return Fit(name, meaning, lambda z: (ratio(z) - 1) / z, lambda z: z / ratio(z), terms, (0, reach**2))


def exp2_fit(name: str, terms: dict[int, int], purpose: str = "") -> Fit:
    meaning = f"2**r = 1 + r * P(r) for |r| <= 1/2{purpose}"
    return Fit(name, meaning, lambda r: (2**r - 1) / r, lambda r: r / 2**r, terms, (-0.5, 0.5))


def log_ratio(z: Real) -> Real:
    """log((1 + s) / (1 - s)) / s, where z = s**2."""
    return 2 * mp.atanh(mp.sqrt(z)) / mp.sqrt(z)


def erf_ratio(z: Real) -> Real:
    return mp.erf(mp.sqrt(z)) / mp.sqrt(z)


def erfc_excess(t: Real) -> Real:
    x = 3 * (1 + t) / (1 - t)
    return (1 + 2 * x) * mp.exp(x * x) * mp.erfc(x) - 1


def erfc_variable(x: float) -> Real:
    return mp.mpf(x - 3) / (x + 3)


def erfcx_excess(u: Real) -> Real:
    t = (1 + u) / 2
    x = 3 * t / (1 - t)
    return ((x + 0.5) * mp.exp(x * x) * mp.erfc(x) - 0.5) / t


@functools.cache
def erfinv_ratio(w: Real) -> Real:
    y = mp.sqrt(-mp.expm1(-w))
    with mp.workprec(80):
        return mp.erfinv(y) / y


def log_gamma_ratio(v: Real) -> Real:
    return mp.loggamma(mp.exp(v)) / ((mp.exp(v) - 2) * v)


def stirling_rest(z: Real) -> Real:
    x = 1 / mp.sqrt(z)
    return x * (mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2)


# The reductions round an inexact quotient, so their remainders overshoot a little.
EXP_REACH = 1.0001 * mp.ln2 / 2
TRIG_REACH = 1.01 * mp.pi / 4
LOG_INTERVAL = (0, 1.0001 * (3 - mp.sqrt(8)) ** 2)

TABLES: list[Fit | Split | Bits] = [
    Split("LN_2", "log(2), to multiply by an exponent", mp.ln2, {32: (8,), 64: (11,)}),
    Split("LOG10_2", "log10(2), to multiply by an exponent", mp.log10(2), {32: (8,), 64: (11,)}),
    Split("LOG2_E_EXCESS", "log2(e) - 1", 1 / mp.ln2 - 1, {32: (), 64: ()}),
    Split("LOG10_E_DEFICIT", "1/2 - log10(e)", 0.5 - 1 / mp.ln10, {32: (), 64: ()}),
    Split("TWO_THIRDS", "2/3", mp.mpf(2) / 3, {64: (0,)}),
    Split("SQRT_8", "sqrt(8)", mp.sqrt(8), {32: (0,), 64: (0,)}),
    Split("QUARTER_PI", "pi/4, to multiply by at most 4", mp.pi / 4, {32: (2,), 64: (2,)}),
    Split("HALF_PI", "pi/2, for fused multiply-adds", mp.pi / 2, {32: (0, 0), 64: (0, 0)}),
    Split("HALF_PI_SHORT", "pi/2, for plain products", mp.pi / 2, {32: (13, 13, 13, 13), 64: (23, 23, 23)}),
    # Read as a number, infinity has a last bit worth 2**972, and the reduction reads 180 bits beyond that.
    Bits("TWO_OVER_PI", "2/pi", lambda: 2 / mp.pi, 972 + 180),
    Fit(
        "EXP",
        "exp(r) = 1 + r * P(r) for |r| <= log(2)/2",
        lambda r: mp.expm1(r) / r,
        lambda r: r / mp.exp(r),
        {32: 5, 64: 11},
        (-EXP_REACH, EXP_REACH),
    ),
    Fit(
        "EXPM1",
        "exp(r) = 1 + r + r**2 * P(r) for |r| <= log(2)/2",
        lambda r: (mp.expm1(r) - r) / r**2,
        lambda r: r**2 / mp.expm1(r),
        {32: 5, 64: 11},
        (-EXP_REACH, EXP_REACH),
    ),
    exp2_fit("EXP2", {32: 5, 64: 11}),
    exp2_fit("EXP2_WIDENED", {64: 6}, ", as precise as a float32 power needs"),
    Fit(
        "LOG",
        "log((1 + s) / (1 - s)) = 2*s + s**3 * P(s**2) for |s| <= 0.172",
        lambda z: (log_ratio(z) - 2) / z,
        lambda z: z / log_ratio(z),
        {32: 3, 64: 7},
        LOG_INTERVAL,
    ),
    Fit(
        "LOG_EXTENDED",
        "log((1 + s) / (1 - s)) = 2*s + 2/3 * s**3 + s**5 * P(s**2) for |s| <= 0.172",
        lambda z: (log_ratio(z) - 2 - 2 * z / 3) / z**2,
        lambda z: z**2 / log_ratio(z),
        {64: 7},
        LOG_INTERVAL,
    ),
    Fit(
        "LOG2_WIDENED",
        "log2((1 + s) / (1 - s)) = s * P(s**2) for |s| <= 0.172, as precise as a float32 power needs",
        lambda z: log_ratio(z) / mp.ln2,
        lambda z: mp.ln2 / log_ratio(z),
        {64: 5},
        LOG_INTERVAL,
    ),
    Fit(
        "CBRT",
        "cbrt(m) = P(m), roughly, for sqrt(1/2) <= m <= sqrt(2)",
        mp.cbrt,
        lambda m: 1 / mp.cbrt(m),
        {32: 3, 64: 5},
        (mp.sqrt(0.5), mp.sqrt(2)),
    ),
    odd_fit("SIN", mp.sin, TRIG_REACH, {32: 3, 64: 6}),
    Fit(
        "COS",
        "cos(x) = 1 - x**2 / 2 + x**4 * P(x**2) for |x| <= 0.793",
        lambda z: (mp.cos(mp.sqrt(z)) - 1 + z / 2) / z**2,
        lambda z: z**2 / mp.cos(mp.sqrt(z)),
        {32: 3, 64: 6},
        (0, TRIG_REACH**2),
    ),
    odd_fit("ARCSIN", mp.asin, 0.5, {32: 5, 64: 12}),
    odd_fit("ARCTAN", mp.atan, 0.5, {32: 5, 64: 12}),
    odd_fit("TANH_REDUCED", mp.tanh, EXP_REACH / 2, {32: 2}),
    odd_fit("TANH", mp.tanh, 0.75, {64: 13}),
    Fit(
        "ERF",
        "erf(x) = x + x * P(x**2) for |x| <= 1",
        lambda z: erf_ratio(z) - 1,
        lambda z: 1 / erf_ratio(z),
        {32: 6, 64: 12},
        (0, 1),
    ),
    Fit(
        "ERF_TAIL",
        "erf(1 + t) = 1 - 2**P(t), from t = 0 until it rounds to 1",
        lambda t: mp.log(mp.erfc(1 + t), 2),
        lambda t: mp.ln2 * mp.erfc(1 + t) / mp.erf(1 + t),
        {32: 6, 64: 18},
        (0, 5),
        float32_interval=(0, 3),
    ),
    Fit(
        "ERFC",
        "erfc(x) = exp(-x**2) * (1 + P((x - 3) / (x + 3))) / (1 + 2*x), from x = 1/2 until it rounds to 0",
        erfc_excess,
        lambda t: 1 / (1 + erfc_excess(t)),
        {32: 9, 64: 22},
        (erfc_variable(0.5), erfc_variable(27.5)),
        float32_interval=(erfc_variable(0.5), erfc_variable(10.5)),
    ),
    Fit(
        "ERFCX",
        "exp(x**2) * erfc(x) = (1/2 + t * P(2*t - 1)) / (x + 1/2), where t = x / (x + 3), for x >= 0",
        erfcx_excess,
        lambda u: 1 / (1 / (1 + u) + erfcx_excess(u)),
        {32: 11, 64: 24},
        (-1, 1),
    ),
    Fit(
        "ERFINV",
        "erfinv(y) = y * P(w - 1), where w = -log(1 - y**2), for w <= 6",
        lambda u: erfinv_ratio(u + 1),
        lambda u: 1 / erfinv_ratio(u + 1),
        {32: 11, 64: 24},
        (-1, 5),
    ),
    Fit(
        "LOG_GAMMA",
        "log(gamma(x)) = (x - 2) * log(x) * P(log(x)) for 1/2 <= x <= 8",
        log_gamma_ratio,
        lambda v: 1 / log_gamma_ratio(v),
        {32: 9, 64: 22},
        (-mp.ln2, 3 * mp.ln2),
    ),
    Fit(
        "STIRLING",
        "log(gamma(x)) = (x - 1/2) * log(x) - x + log(2*pi) / 2 + P(1 / x**2) / x for x >= 8",
        stirling_rest,
        lambda z: mp.sqrt(z) / mp.loggamma(1 / mp.sqrt(z)),
        {32: 2, 64: 5},
        (0, 1 / 64),
    ),
    Fit(
        "SINC",
        "sin(pi*x) / pi = x + x**3 * P(x**2) for |x| <= 1/2",
        lambda z: (mp.sincpi(mp.sqrt(z)) - 1) / z,
        lambda z: z / mp.sincpi(mp.sqrt(z)),
        {32: 4, 64: 8},
        (0, 0.25),
    ),
]

HEADER = '''\
"""Constants split into parts, and polynomials P with the lowest degree first, by the width of the float.

Generated by tools/fit_polynomials.py; do not edit. Errors are relative, before the coefficients are rounded.
"""

Table = dict[int, tuple[float, ...]]

# fmt: off
'''


def module_text() -> str:
    return HEADER + "".join("\n" + "\n".join(table.lines()) + "\n" for table in TABLES)


if __name__ == "__main__":
    OUTPUT.write_text(module_text())
