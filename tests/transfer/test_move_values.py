"""Values come back new, complete, and with their structure."""

import collections
import dataclasses
import functools
import types

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyro import poutine
from pyro.distributions import transforms

from ppl_devices import DevicePolicy, PplDevicesError, to_cpu
from tests.support import CPU, assert_all_on

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True, slots=True)
class Batch:
    x: object
    label: str = "batch"


class Config(dict):
    def __init__(self, x):
        super().__init__(x=x)
        self.__dict__ = self


class Tagged(list):
    def __init__(self, x, tag):
        super().__init__([x])
        self.tag = tag


CONTAINERS = {
    "list": lambda x: [x, 1],
    "tuple": lambda x: (x, "a"),
    "dict": lambda x: {"x": x, (1, 2): None},
    "key": lambda x: {(x, 1): "value"},
    "set": lambda x: {x},
    "frozenset": lambda x: frozenset([x]),
    "namedtuple": lambda x: Pair(x, None),
    "ordered": lambda x: collections.OrderedDict(b=x, a=1),
    "defaultdict": lambda x: collections.defaultdict(list, x=x),
    "deque": lambda x: collections.deque([x], maxlen=3),
    "userdict": lambda x: collections.UserDict(x=x),
    "proxy": lambda x: types.MappingProxyType({"x": x}),
    "dataclass": Batch,
    "attribute dict": Config,
    "list subclass": lambda x: Tagged(1, tag=x),
    "torch result": lambda x: x.max(0),
    "partial": lambda x: [functools.partial(torch.add, other=x)],
}


@pytest.mark.parametrize("make", CONTAINERS.values(), ids=CONTAINERS)
def test_a_container_comes_back_new_with_its_type(policy, device, make):
    source = make(torch.arange(3.0))
    moved = policy.move(source)
    assert type(moved) is type(source)
    assert_all_on(moved, device)
    assert_all_on(source, CPU)
    assert repr(to_cpu(moved)) == repr(source)


def test_an_object_array_moves(policy, device):
    source = np.empty(2, dtype=object)
    source[0] = torch.ones(2)
    assert policy.move(source)[0].device == device
    assert source[0].is_cpu


@st.composite
def tangles(draw):
    """Lists, dicts and tuples that share tensors and each other, with cycles."""
    dtypes = draw(st.lists(st.sampled_from([torch.float32, torch.int64, torch.bool]), min_size=1))
    pool = [torch.full((2,), index).to(dtype) for index, dtype in enumerate(dtypes)]
    for kind in draw(st.lists(st.sampled_from([list, tuple, dict, Batch]), max_size=8)):
        items = [pool[i] for i in draw(st.lists(st.integers(0, len(pool) - 1), max_size=3))]
        pool.append(dict(enumerate(items)) if kind is dict else kind(items))
    for each in pool:
        if isinstance(each, list):
            each.append(pool[draw(st.integers(0, len(pool) - 1))])
    return pool


def assert_same_graph(old, new, twins, device):
    if id(old) in twins:
        assert twins[id(old)] is new
        return
    twins[id(old)] = new
    assert type(old) is type(new)
    if isinstance(old, torch.Tensor):
        assert new.device == device
        assert new.dtype == (torch.float64 if old.is_floating_point() else old.dtype)
        assert new.tolist() == old.tolist()
        return
    for pair in zip(items_of(old), items_of(new), strict=True):
        assert_same_graph(*pair, twins, device)


def items_of(obj):
    return [obj.x] if isinstance(obj, Batch) else obj.values() if isinstance(obj, dict) else obj


@given(tangles(), st.booleans())
def test_any_graph_keeps_its_shape(device, source, copy):
    moved = DevicePolicy(device, torch.float64).move(source, copy=copy)
    assert_same_graph(source, moved, {}, device)
    assert_all_on(source, CPU, torch.float32)


def test_each_distinct_tensor_is_copied_once_and_never_again(policy, sim, monkeypatch):
    synchronisations = []
    monkeypatch.setattr(torch.accelerator, "synchronize", synchronisations.append)
    shared = torch.ones(10)
    sim.reset_stats()
    moved = policy.move([shared, {"again": shared}, torch.ones(5)])
    assert (sim.stats().h2d_copies, sim.stats().h2d_bytes, sim.stats().scalar_reads) == (2, 60, 0)
    again = policy.move(moved)
    assert again is not moved
    assert again[0] is moved[0]
    assert sim.stats().h2d_copies == 2
    assert synchronisations == [policy.device]


@given(st.data())
def test_any_view_keeps_its_values_and_takes_no_more_than_it_shows(device, data):
    base = torch.arange(60.0).reshape(3, 4, 5)
    view = base.permute(data.draw(st.permutations(range(3))))
    view = view[
        tuple(
            slice(data.draw(st.integers(0, 2)), None, data.draw(st.integers(1, 2)))
            for _ in range(3)
        )
    ]
    stored = view.numel()
    view = view.expand(data.draw(st.integers(1, 1000)), *view.shape)
    policy = DevicePolicy(device, torch.float64)
    alone, (together, moved_base) = policy.move(view), policy.move((view, base))
    assert alone.tolist() == together.tolist() == view.tolist()
    assert alone.untyped_storage().nbytes() == 8 * stored
    assert together.untyped_storage().data_ptr() == moved_base.untyped_storage().data_ptr()


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
def test_a_sparse_tensor_stays_sparse(device, layout):
    dense = torch.eye(3) * 2
    moved = DevicePolicy(device, torch.float64).move(dense.to_sparse(layout=layout))
    assert (moved.layout, moved.device, moved.dtype) == (layout, device, torch.float64)
    assert to_cpu(moved).to_dense().tolist() == dense.tolist()


@pytest.mark.parametrize("make", [torch.nn.Parameter, torch.Tensor.requires_grad_])
def test_a_leaf_stays_a_leaf_with_its_gradient(policy, device, make):
    leaf = make(torch.ones(2))
    (3 * leaf).sum().backward()
    moved, gradient = policy.move((leaf, leaf.grad))
    assert (type(moved), moved.is_leaf, moved.requires_grad) == (type(leaf), True, True)
    assert moved.grad is gradient
    assert (gradient.device, gradient.tolist()) == (device, [3, 3])
    assert_all_on(leaf, CPU)


def test_a_computed_tensor_keeps_its_history(policy):
    leaf = torch.ones(2, requires_grad=True)
    (policy.move((2 * leaf).expand(5, 2)) * policy.tensor([1.0, 2.0])).sum().backward()
    assert leaf.grad.tolist() == [10, 20]


@pytest.mark.parametrize("on_device", [False, True])
def test_to_cpu_detaches_values_but_not_parameters(device, on_device):
    leaf = torch.ones(
        2, dtype=torch.float64, device=device if on_device else CPU, requires_grad=True
    )
    leaf.sum().backward()
    moved = to_cpu([leaf, 2 * leaf, torch.nn.Parameter(leaf.detach())])
    assert [each.numpy().tolist() for each in moved[:2]] == [[1, 1], [2, 2]]
    assert moved[2].requires_grad
    assert leaf.requires_grad
    assert_all_on(moved, CPU, torch.float64)


def test_between_two_devices_nothing_passes_the_host(policy, other_device, sim):
    source = policy.move({"x": torch.ones(4)})
    sim.reset_stats()
    assert DevicePolicy(other_device).move(source)["x"].device == other_device
    assert (sim.stats().d2d_copies, sim.stats().d2h_copies) == (1, 0)


def test_copy_duplicates_even_what_is_in_place():
    source = torch.zeros(2)
    to_cpu(source, copy=True).add_(1)
    assert source.tolist() == [0, 0]


def test_what_torch_wants_on_the_host_stays_there(policy, device):
    packed = torch.nn.utils.rnn.pack_sequence([torch.ones(2, 1), torch.ones(1, 1)])
    pixels = torch.zeros_like(torch.get_rng_state())
    moved = policy.move({"saved": torch.get_rng_state(), "packed": packed, "pixels": pixels})
    torch.set_rng_state(moved["saved"])
    assert moved["packed"].batch_sizes.is_cpu
    assert moved["packed"].data.device == moved["pixels"].device == device


DISTRIBUTIONS = {
    "broadcast": lambda: dist.Normal(0.0, 1.0).expand([3, 2]).to_event(1),
    "aliased parameter": lambda: dist.Categorical(torch.tensor([0.2, 0.8])),
    "covariance": lambda: dist.MultivariateNormal(torch.zeros(4, 2), 2 * torch.eye(2)),
    "low rank": lambda: dist.LowRankMultivariateNormal(
        torch.zeros(3), torch.ones(3, 1), torch.ones(3)
    ),
    "bounds": lambda: dist.Uniform(torch.zeros(2), torch.tensor([1.0, 2.0])),
    "masked": lambda: dist.Poisson(torch.ones(2)).mask(torch.tensor([True, False])),
    "mixture": lambda: dist.MixtureSameFamily(
        dist.Categorical(torch.ones(2)), dist.Normal(torch.arange(2.0), 1.0)
    ),
    "transformed": lambda: dist.TransformedDistribution(
        dist.LogNormal(torch.zeros(2), 1.0),
        transforms.AffineTransform(torch.ones(2), torch.tensor([2.0, 3.0]), cache_size=1).inv,
    ),
    "hmm": lambda: dist.DiscreteHMM(
        torch.zeros(2), torch.eye(2), dist.Normal(torch.arange(2.0), 1.0), duration=3
    ),
}


@pytest.mark.parametrize("make", DISTRIBUTIONS.values(), ids=DISTRIBUTIONS)
def test_a_distribution_gives_the_same_density(device, make):
    source = make()
    value = source.sample()
    expected = source.log_prob(value)  # Fills the lazy properties.
    policy = DevicePolicy(device, torch.float64)
    moved = policy.move(source)
    assert_all_on(moved, device, torch.float64)
    assert_all_on(source, CPU, torch.float32)
    assert moved.sample().device == device
    torch.testing.assert_close(moved.log_prob(policy.move(value)).cpu().float(), expected)


def test_a_moved_transform_does_not_reuse_the_old_inverse(policy):
    source = transforms.ComposeTransform([transforms.AffineTransform(torch.ones(2), 2.0)])
    inverse = source.inv
    assert policy.move(source).inv(policy.tensor([3.0, 5.0])).tolist() == [1, 2]
    assert source.inv is inverse


def test_a_trace_moves_whole_and_leaves_the_store_alone(policy, device):
    def model(y):
        loc = pyro.param("loc", torch.zeros(4), event_dim=0)
        with (
            pyro.plate("n", 4, subsample_size=2) as rows,
            poutine.mask(mask=torch.tensor([True, False])),
        ):
            scale = pyro.param("scale", torch.ones(4), dist.constraints.positive, event_dim=0)
            return pyro.sample("y", dist.Normal(loc[rows], scale), obs=y[rows])

    trace = poutine.trace(model).get_trace(torch.ones(4))
    trace.compute_score_parts()
    trace.pack_tensors()
    moved = policy.move(trace)
    assert_all_on(moved, device)
    assert_all_on((trace, pyro.get_param_store()), CPU)
    assert moved.nodes["_RETURN"]["value"] is moved.nodes["y"]["value"]
    assert moved.nodes["loc"]["value"].unconstrained() is moved.nodes["loc"]["value"]
    assert moved.nodes["n"]["fn"]().device == device
    assert moved.nodes["y"]["packed"]["log_prob"]._pyro_dims == "a"
    assert moved.log_prob_sum().item() == trace.log_prob_sum().item()
    assert to_cpu(moved).nodes["y"]["log_prob"].numpy().shape == (2,)


def nested(depth):
    value = torch.ones(1)
    for _ in range(depth):
        value = [value]
    return value


def test_nesting_is_fine_up_to_the_stated_limit(policy, device):
    assert_all_on(policy.move(nested(1000)), device)
    with pytest.raises(PplDevicesError, match="more than 1,000 levels"):
        policy.move(nested(1001))


@pytest.mark.parametrize(
    ("obj", "remedy"),
    [
        (np.ones(2), "policy.tensor"),
        ((each for each in [torch.ones(1)]), "each item"),
        (torch.nn.Linear, "instance"),
        (object(), "register_type"),
    ],
)
def test_an_unsupported_object_is_refused_with_a_remedy(policy, obj, remedy):
    with pytest.raises(TypeError, match=remedy) as caught:
        policy.move(obj)
    assert isinstance(caught.value, PplDevicesError)


def test_a_tensor_without_data_is_named(policy):
    with pytest.raises(PplDevicesError, match=r'dict\["w"\] could not be copied from meta'):
        policy.move({"w": torch.ones(2, device="meta")})
