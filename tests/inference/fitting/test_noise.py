"""Noise split off from torch's samplers, and drawn in blocks, has the laws that it should."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch import distributions as dist

from ppl_devices.compiler.trace.draws import PERMUTATION, Draw, Drawing
from ppl_devices.inference.fitting.step.noise import NoiseLayout, NoiseStream

CPU = torch.device("cpu")
COUNT = 20_000


def split(sample):
    draws = []
    with Drawing(lambda draw, device: draws.append(draw) or draw.make(device)):
        values = sample()
    assert draws
    return values


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [0.1, 0.9, 1.0, 3.5, 1e6])
def test_gamma_and_beta_draws_have_their_laws(shape, dtype):
    a, b = torch.tensor([shape, 2.0], dtype=dtype)
    gammas = split(lambda: dist.Gamma(a, b).sample([COUNT]))
    assert stats.kstest(gammas.double(), stats.gamma(shape, scale=0.5).cdf).pvalue > 1e-3
    betas = split(lambda: dist.Beta(b, a.clamp(min=0.9)).sample([COUNT]))
    assert stats.kstest(betas.double(), stats.beta(2, max(shape, 0.9)).cdf).pvalue > 1e-3


@pytest.mark.parametrize(
    ("sample", "law"),
    [
        (lambda: dist.Normal(1.0, 2.0).sample([COUNT]), stats.norm(1, 2)),
        (lambda: dist.Uniform(1.0, 3.0).sample([COUNT]), stats.uniform(1, 2)),
        (lambda: dist.Exponential(2.0).sample([COUNT]), stats.expon(scale=0.5)),
        (lambda: dist.Laplace(0.0, 2.0).sample([COUNT]), stats.laplace(0, 2)),
        (lambda: dist.StudentT(3.0).sample([COUNT]), stats.t(3)),
        (lambda: torch.empty(COUNT).normal_(std=3.0), stats.norm(0, 3)),
        (lambda: torch.randn_like(torch.empty(COUNT)), stats.norm()),
    ],
)
def test_continuous_draws_have_their_laws(sample, law):
    assert stats.kstest(split(sample), law.cdf).pvalue > 1e-3


@pytest.mark.parametrize(
    ("sample", "shares"),
    [
        (
            lambda: dist.Categorical(torch.tensor([0, 1, 0, 3.0])).sample([COUNT]),
            [0, 0.25, 0, 0.75],
        ),
        (lambda: torch.multinomial(torch.tensor([3, 1.0]).expand(COUNT, 2), 1), [0.75, 0.25]),
        (lambda: dist.Bernoulli(0.2).sample([COUNT]), [0.8, 0.2]),
        (lambda: torch.empty(COUNT).bernoulli_(torch.tensor([0.2])), [0.8, 0.2]),
        (lambda: torch.native_dropout(torch.ones(COUNT), 0.5, True)[0], [0.5, 0, 0.5]),
        (lambda: torch.randint(1, 3, [COUNT]), [0, 0.5, 0.5]),
        (lambda: torch.randint(2, [COUNT]), [0.5, 0.5]),
    ],
)
def test_discrete_draws_have_their_laws(sample, shares):
    found = split(sample).long().flatten().bincount() / COUNT
    assert found.tolist() == pytest.approx(shares, abs=0.012)
    assert (found == 0).tolist() == [share == 0 for share in shares]


@given(st.integers(1, 200), st.floats(0, 1), st.sampled_from([None, 2000]))
@pytest.mark.slow
def test_subsamples_have_no_repeats_and_cover_the_rows_evenly(size, share, memory_limit):
    width = max(1, int(size * share))
    layout = NoiseLayout([Draw(PERMUTATION, (size,), (width,), torch.int64)])
    stream, blocks = NoiseStream(layout, CPU, memory_limit), []
    while sum(map(len, blocks)) < 300:
        blocks += stream.peek(min(37, stream.ready()))
        stream.advance(len(blocks[-1]))
    rows = torch.cat(blocks)
    assert rows.sort(1).values.diff(dim=1).gt(0).all()
    expected = len(rows) * width / size
    assert (rows.flatten().bincount(minlength=size) - expected).abs().max() < 5 * expected**0.5


@given(st.integers(1, 200), st.integers(0, 40), st.sampled_from([None, 500, 2000]))
def test_a_stream_goes_on_from_any_position_as_it_would_have(size, taken, memory_limit):
    def take(stream, count):
        rows = []
        for _ in range(count):
            stream.ready()
            rows.append([column.tolist() for column in stream.peek(1)])
            stream.advance(1)
        return rows

    subsample = Draw(PERMUTATION, (size,), (1 + size // 7,), torch.int64)
    layout = NoiseLayout([subsample, Draw("normal_", (), (3,), torch.float32)])
    first, second = (NoiseStream(layout, CPU, memory_limit) for _ in range(2))
    take(first, taken)
    second.go_to(first.position())
    assert take(second, 30) == take(first, 30)
