"""`policy.profile`. Where time matters, the model moves the clock on, so nothing is timed."""

import dataclasses
import random
import time

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ppl_devices import DevicePolicy, PplDevicesError
from ppl_devices.compiler.backends.cpp.backend import CppBackend, CppExecutable
from ppl_devices.compiler.backends.graph import GraphExecutable
from ppl_devices.compiler.backends.inductor import InductorBackend
from ppl_devices.compiler.backends.replay import replay
from ppl_devices.compiler.build import preferring
from ppl_devices.core import placement
from ppl_devices.core.available import Room
from ppl_devices.diagnose.profiling import _bench, _measure, profile
from ppl_devices.diagnose.profiling._advice import recommendation
from ppl_devices.diagnose.profiling.report import Timing
from tests.rounds import changed, global_state
from tests.support import CPU, memory_in_use

pytestmark = pytest.mark.slow

Y = torch.linspace(-1, 2, 5000, dtype=torch.float64)
GPU = torch.device("cuda", 0)


def normal(y):
    mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
    with pyro.plate("row", len(y)):
        pyro.sample("y", dist.Normal(mu, 1.0), obs=y)


def rows(report, device, *, eager=False):
    return [t for t in report.timings if t.device == device and (t.kind == "eager") == eager]


def traced(device, **options):
    return DevicePolicy(device, compile=False, **options)


@pytest.fixture(autouse=True)
def brief_timings(monkeypatch):
    monkeypatch.setattr(_bench, "_LONGEST_TIMING", 0.002)


@pytest.fixture
def clock(monkeypatch):
    """Runs a thousand times slower than the real one, but for what is added to `skipped`."""

    class Clock:
        skipped = 0.0

        def __call__(self):
            return time.perf_counter() / 1000 + self.skipped

    clock = Clock()
    for module in (_bench, _measure, profile):
        monkeypatch.setattr(module, "perf_counter", clock)
    monkeypatch.setattr(_bench, "_LONGEST_TIMING", 2e-6)
    return clock


def test_the_table_has_the_engines_that_sample_uses_for_4_and_256_chains(policy, clock):
    report = policy.profile(normal, (Y,))
    on_device = "compiled" if policy.device.type == "cuda" else "traced"
    engines = [(CPU, "eager"), (CPU, "compiled"), (policy.device, "eager")]
    assert [(t.device, t.kind, t.chains) for t in report.timings] == [
        (*engine, chains)
        for engine in [*engines, (policy.device, on_device)]
        for chains in (4, 256)
    ]
    assert all(t.seconds > 0 and t.timed_chains == t.chains for t in report.timings)
    assert report.dtype is torch.float64
    lines = repr(report).splitlines()
    assert len(lines) == 2 + 8 + len(report.notes) + 1 and lines[-1] == report.recommendation
    assert str(report) == repr(report)
    with pytest.raises(dataclasses.FrozenInstanceError):
        report.recommendation = ""

    # Every engine holds the data. A batched graph also holds a residual for each chain, and the
    # C++ code, which takes a thread's chains in turn, does not.
    assert all(t.peak_bytes > Y.nbytes for t in report.timings)
    assert 256 * Y.nbytes < rows(report, policy.device)[1].peak_bytes < 10 * 256 * Y.nbytes
    assert rows(report, CPU)[1].peak_bytes < 256 * Y.nbytes


def test_peak_memory_is_what_the_devices_allocator_sees(sim, device):
    size = 2**20

    def work():
        first = torch.ones(size, dtype=torch.uint8, device=device)
        second = (first + 1)[::2]
        del first
        return second.new_zeros(3 * size), torch.ones(10 * size)

    torch.accelerator.reset_peak_memory_stats(device)
    before = memory_in_use(device)
    found = _measure.peak_bytes(work, device, ())
    assert found == 4 * size
    assert found == pytest.approx(torch.accelerator.max_memory_allocated(device) - before, abs=64)


def test_the_clock_is_read_only_when_the_device_has_finished(device, clock, monkeypatch):
    queue = [100.0]  # Earlier work, which must not count.

    def synchronize(waited_for):
        assert waited_for == device
        clock.skipped += sum(queue)
        queue.clear()

    monkeypatch.setattr(torch.accelerator, "synchronize", synchronize)
    seconds = _measure.seconds_for(lambda count: queue.append(0.01 * count), device, 1.0)
    assert seconds == pytest.approx(0.01, rel=0.01)


def test_the_native_code_takes_as_many_gradients_as_are_counted(monkeypatch, clock):
    counted, seen = [], []

    def seconds_for(repeat, device, budget):
        seen.clear()
        repeat(7)
        counted.append(sum(seen))
        return 1e-6

    class Counting(CppExecutable):
        def launch(self, number, launch, work):
            seen.append(launch.rows * launch.repeats)
            return super().launch(number, launch, work)

    backend = CppBackend()
    backend.compile = Counting
    monkeypatch.setattr(_bench, "seconds_for", seconds_for)
    with preferring(backend):
        report = DevicePolicy("cpu").profile(normal, (Y,), chains=3)
    assert counted[-1] == 7 * 3 and report.timings[-1].seconds == 1e-6 / 3
    assert {t.device for t in report.timings} == {CPU} and "no move to weigh" in repr(report)


@pytest.mark.parametrize("cost", [0.2, 5.0])
def test_a_slow_model_takes_a_minute_and_estimates_are_marked(device, clock, cost, monkeypatch):
    # A model that moved the clock itself would be found to change Python state, and stay eager.
    monkeypatch.setattr(time, "sleep", lambda s: setattr(clock, "skipped", clock.skipped + s))

    def slow(y):
        time.sleep(cost)
        normal(y)

    report = traced(device).profile(slow, (Y[:5],))
    assert clock.skipped <= 60
    for side in (CPU, device):
        few, many = rows(report, side, eager=True)
        assert [few.seconds, many.seconds] == pytest.approx([cost] * 2, rel=0.01)
        assert many.timed_chains <= 5
        assert {t.obstacle for t in rows(report, side)} == {None if cost < 1 else "out of time"}
    assert "estimated from" in repr(report)
    assert ("larger seconds=" in repr(report)) == ("when eager" in repr(report)) == (cost > 1)


def test_an_untraceable_model_is_timed_eagerly_and_its_line_is_named(policy):
    def branching(y):
        mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(mu if mu > 0 else -mu, 1.0), obs=y)

    report = policy.profile(branching, kwargs={"y": Y[0]}, chains=2)
    assert [(t.device, t.kind) for t in report.timings] == [
        (CPU, "eager"),
        (policy.device, "eager"),
    ]
    (note,) = report.notes
    assert "branches on a sampled value" in note and "test_profile.py:" in note


@pytest.mark.parametrize(("cxx", "why"), [("absent++", "no C++ compiler"), ("false", "failed")])
def test_without_a_working_compiler_the_graph_is_timed(tmp_path, monkeypatch, cxx, why):
    monkeypatch.setenv("PPL_DEVICES_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CXX", cxx)
    report = DevicePolicy("cpu").profile(normal, (Y[:5],), chains=2)
    assert [t.kind for t in report.timings] == ["eager", "traced"] and why in repr(report)


@pytest.mark.parametrize(
    ("offset", "seconds", "kind", "note"),
    [(0, 60, "compiled", ""), (1, 60, "traced", "model's values"), (0, 5, "traced", "seconds=")],
)
def test_an_accelerators_code_is_timed_if_it_is_right_and_there_is_time_to_build_it(
    sim, device, clock, offset, seconds, kind, note
):
    def translate(trace, examples):
        return lambda points: [
            x + offset if x.is_floating_point() else x for x in replay(trace)(points)
        ]

    backend = InductorBackend()
    backend.serves, backend.compile = device.__eq__, lambda job: GraphExecutable(job, translate)
    with preferring(backend):
        report = DevicePolicy(device).profile(normal, (Y,), chains=2, seconds=seconds)
    assert report.timings[-1].kind == kind and note in "".join(report.notes)


def test_chains_that_do_not_fit_the_device_are_marked(sim, device, clock):
    with sim.memory_limit(memory_in_use(device) + 50 * Y.nbytes):
        report = traced(device).profile(normal, (Y,), chains=(2, 64))
    assert [t.obstacle for t in rows(report, device)] == [None, "out of memory"]
    assert f"64 chains (out of memory on {device})" in report.recommendation


def test_chains_that_would_not_fit_the_host_are_never_tried(monkeypatch, clock):
    monkeypatch.setattr(_bench, "room_on", lambda device: Room(60 * Y.nbytes, "free"))
    report = traced("cpu").profile(normal, (Y,), chains=(2, 64))
    few, many = rows(report, CPU)
    assert (few.obstacle, many.obstacle, many.seconds) == (None, "out of memory", None)
    assert many.timed_chains < 30 and many.peak_bytes > 64 * Y.nbytes


def test_under_a_memory_limit_fewer_chains_give_a_good_estimate(clock):
    whole, limited = (
        traced("cpu", memory_limit=limit).profile(normal, (Y,), chains=(2, 32)).timings[-1]
        for limit in (None, 30 * Y.nbytes)
    )
    assert limited.timed_chains < whole.timed_chains == 32 and limited.seconds > 0
    assert limited.peak_bytes == pytest.approx(whole.peak_bytes, rel=0.2)


def test_a_model_that_only_the_device_cannot_run_stays_on_the_cpu(device):
    def picky(y):
        if not y.is_cpu:
            raise NotImplementedError("no such kernel")
        normal(y)

    report = traced(device).profile(picky, (Y[:5],), chains=2)
    assert report.recommendation == f"Stay on the CPU for 2 chains (failed on {device})."
    assert "no such kernel" in repr(report)


def test_a_device_without_float64_is_weighed_in_float32(device, monkeypatch):
    monkeypatch.setattr(placement, "_DEVICE_TYPES_WITHOUT_FLOAT64", {device.type})
    report = traced(device).profile(normal, (Y[:5],), chains=2)
    assert report.dtype is torch.float32 and "only with dtype=torch.float32" in repr(report)
    assert all(t.seconds > 0 for t in rows(report, device))


def test_nothing_global_changes_and_the_callers_modes_do_not_matter(device):
    layer = torch.nn.Linear(1, 1)
    kept = pyro.param("kept", torch.ones(()))

    def meddling(y):
        random.random(), np.random.rand(), torch.rand(())
        pyro.module("layer", layer)
        normal(layer(y[:, None])[:, 0] * pyro.param("new", torch.ones(())) * pyro.param("kept"))

    with torch.inference_mode(), pyro.poutine.trace() as outer:
        before = global_state(device)
        report = traced(device).profile(meddling, (Y[:5],), chains=2)
        assert changed(before, global_state(device)) == []
    assert not outer.trace.nodes and all(t.seconds > 0 for t in report.timings)
    for tensor in (layer.weight, kept, pyro.param("kept")):
        assert (tensor.device, tensor.dtype, tensor.grad) == (CPU, torch.float32, None)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        ({"chains": ()}, ValueError, "at least one"),
        ({"chains": (4, 0)}, ValueError, "at least 1"),
        ({"chains": "4"}, TypeError, "whole number"),
        ({"seconds": 0}, ValueError, "positive"),
        ({"seconds": None}, TypeError, "a number"),
        ({"args": Y}, TypeError, r"args=\(x,\)"),
        ({"model": 3}, TypeError, "callable"),
        ({"model": lambda y: None}, ValueError, "no continuous latent"),
    ],
)
def test_bad_input_is_refused(policy, call, kind, message):
    with pytest.raises(kind, match=message) as raised:
        policy.profile(**{"model": normal, "args": (Y,), **call})
    assert isinstance(raised.value, PplDevicesError)


def timing(device, chains, seconds, setup=0.0):
    common = {"device": device, "kind": "compiled", "chains": chains, "timed_chains": chains}
    return Timing(seconds=seconds, setup_seconds=setup, **common)


def test_the_recommendation_can_differ_between_few_and_many_chains():
    timings = [timing(CPU, 4, 1e-5), timing(CPU, 256, 1e-5), timing(GPU, 4, 1.2e-4)]
    assert recommendation([*timings, timing(GPU, 256, 1e-6, setup=20)], GPU, "move to cuda:0") == (
        "Stay on the CPU for 4 chains (12 times as fast); "
        "move to cuda:0 for 256 chains (10 times as fast)."
    )
    # 9 us saved on each of 12 gradients of 4 chains is 432 us a draw.
    slow_to_build = [timing(CPU, 4, 1e-5), timing(GPU, 4, 1e-6, setup=4.32)]
    assert "only after 10,000 draws" in recommendation(slow_to_build, GPU, "move")


@given(cpu=st.floats(1e-8, 1), ratio=st.floats(0.01, 100), setup=st.floats(0, 100))
def test_a_move_is_advised_only_if_a_default_run_would_end_sooner(cpu, ratio, setup):
    line = recommendation([timing(CPU, 4, cpu), timing(GPU, 4, cpu * ratio, setup)], GPU, "move")
    here, there = 4 * 24_000 * cpu, 4 * 24_000 * cpu * ratio + setup
    assert there <= here if line.startswith("Move") else there > 0.79 * here
