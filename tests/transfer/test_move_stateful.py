"""Modules, torch's optimisers and users' own classes change in place, wholly or not at all."""

import copy
import pkgutil
import threading

import pyro.distributions as dist
import pytest
import torch
from torch import nn

from ppl_devices import DevicePolicy, PplDevicesError, register_type, to_cpu
from ppl_devices.transfer.adapters import adapted_names, qualified_name
from tests.support import CPU, assert_all_on, memory_in_use


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.tied = nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3)
        self.tied.weight = self.first.weight
        self.offsets = {"plain": torch.ones(3)}

    def forward(self, x):
        return self.tied(self.norm(self.first(x)).tanh()) + self.offsets["plain"]


class Holder:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Slotted:
    __slots__ = ("__hidden", "empty")

    def __init__(self, x):
        self.__hidden = x


def test_a_module_keeps_its_parameters_gradients_and_hooks(device):
    net, x, calls = Net(), torch.randn(5, 3), []
    weight = net.first.weight
    weight.register_hook(calls.append)
    net(x).sum().backward()
    gradient = weight.grad.clone()
    policy = DevicePolicy(device, torch.float64)
    assert policy.move(net) is net
    assert_all_on(net.state_dict(), device, torch.float64)
    assert net.first.weight is net.tied.weight is weight
    assert net.norm.num_batches_tracked.dtype == torch.int64
    net(policy.move(x)).sum().backward()
    torch.testing.assert_close(weight.grad.cpu().float(), 2 * gradient)
    assert len(calls) == 2


def test_a_copied_module_shares_nothing_with_its_source(policy, device):
    net = Net()
    twin = policy.move(net, copy=True)
    twin.register_buffer("extra", policy.tensor([1.0]))
    twin.register_forward_hook(lambda *_: 1 / 0)
    assert_all_on(twin, device)
    assert_all_on(net, CPU)
    assert twin.first.weight is twin.tied.weight
    assert net(torch.ones(2, 3)).shape == (2, 3)
    assert not hasattr(net, "extra")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_lazy_and_scripted_modules_move(policy, device):
    for module in (nn.LazyLinear(2), torch.jit.script(nn.Sequential(nn.Linear(3, 2)))):
        assert policy.move(module)(torch.ones(3, device=device)).device == device


def test_a_recurrent_module_runs_after_a_change_of_dtype():
    lstm = DevicePolicy("cpu", torch.float64).move(nn.LSTM(2, 2))
    assert lstm(torch.ones(3, 2, dtype=torch.float64))[0].dtype == torch.float64


def test_a_module_moved_in_inference_mode_can_still_be_trained(policy):
    net = Net()
    with torch.inference_mode():
        policy.move(net)
    net(policy.move(torch.randn(4, 3))).sum().backward()
    assert net.first.weight.grad is not None


def test_a_flow_inside_a_distribution_moves_in_place(policy, device):
    flow = dist.transforms.spline(2)
    moved = policy.move(dist.TransformedDistribution(dist.Normal(torch.zeros(2), 1.0), [flow]))
    assert moved.transforms[0] is flow
    assert_all_on(moved, device)


@pytest.mark.parametrize("move", [lambda p, x: p.move(x), lambda p, x: to_cpu(p.move(x))])
def test_a_view_of_a_parameter_follows_it(policy, move):
    module = nn.Module()
    module.loc = nn.Parameter(torch.zeros(1))
    module.prior = dist.Normal(module.loc, torch.ones(4))
    move(policy, module)
    module.prior.log_prob(torch.ones_like(module.prior.scale)).sum().backward()
    assert module.loc.grad.tolist() == [4]


@pytest.mark.parametrize("name", ["Adam", "AdamW", "NAdam", "ASGD", "RMSprop", "Adagrad", "LBFGS"])
def test_a_torch_optimiser_continues_as_if_never_moved(policy, name):
    def train(move_at):
        weight = torch.tensor([1.0, -2.0], dtype=torch.float64, requires_grad=True)
        optimiser = getattr(torch.optim, name)([weight], lr=0.05)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimiser, 0.9)

        def closure():
            optimiser.zero_grad()
            loss = (weight**4).sum()
            loss.backward()
            return loss

        for step in range(6):
            if step in move_at:
                move_at[step](schedule)
                assert weight.device == (policy.device if step == 2 else CPU)
            optimiser.step(closure)
            schedule.step()
        return weight.tolist()

    assert train({2: policy.move, 4: to_cpu}) == pytest.approx(train({}), rel=1e-6)


def test_a_step_count_stays_on_the_host_in_its_own_dtype(device):
    weight = nn.Parameter(torch.ones(2))
    weight.grad = torch.ones(2)
    optimiser = torch.optim.Adam([weight])
    optimiser.step()
    policy = DevicePolicy(device, torch.float16)
    for state in (
        policy.move(optimiser.state_dict())["state"][0],
        policy.move(optimiser).state[weight],
    ):
        assert (state["step"].device, state["step"].dtype) == (CPU, torch.float32)
        assert (state["exp_avg"].device, state["exp_avg"].dtype) == (device, torch.float16)


def test_a_copied_optimiser_steps_the_copied_parameters(policy):
    weight = nn.Parameter(torch.ones(1))
    weight.grad = torch.ones(1)
    schedule = torch.optim.lr_scheduler.StepLR(torch.optim.SGD([weight], lr=1), 10)
    twin, twin_schedule = policy.move((weight, schedule), copy=True)
    twin_schedule.optimizer.step()
    assert (twin.item(), weight.item()) == (0, 1)


def test_a_users_object_moves_in_place_and_the_values_it_was_given_do_not(policy, device):
    data, lock = {"x": torch.ones(2)}, threading.Lock()
    holder = Holder(data=data, slotted=Slotted(torch.ones(1)), lock=lock)
    holder.itself = [holder]
    assert policy.move([holder])[0] is holder
    assert_all_on(holder, device)
    assert data["x"].is_cpu
    assert holder.itself == [holder]
    assert holder.lock is lock


@pytest.mark.slow
def test_running_out_of_memory_halfway_changes_nothing_and_leaks_nothing(policy, sim):
    net = nn.Sequential(*(nn.Linear(100, 100) for _ in range(5)))
    before, in_use = copy.deepcopy(net.state_dict()), memory_in_use()
    with sim.memory_limit(in_use + 100_000), pytest.raises(torch.OutOfMemoryError) as caught:
        policy.move(net)
    assert isinstance(caught.value, PplDevicesError)
    assert "Sequential.2.weight" in str(caught.value)
    assert "197.3 KiB" in str(caught.value)
    assert torch.accelerator.memory_allocated() <= in_use
    torch.testing.assert_close(net.state_dict(), before)


def test_a_failure_while_changing_objects_is_rolled_back(policy):
    class Fussy(Holder):
        pass

    def update(obj, parts):
        if not parts["x"].is_cpu:
            raise KeyboardInterrupt

    register_type(Fussy, lambda obj: {"x": obj.x}, update=update)
    net = Net()
    net(torch.randn(4, 3)).sum().backward()
    holder = Holder(net=net, y=torch.ones(1), inner=[[[Fussy(x=torch.ones(1))]]])
    with pytest.raises(KeyboardInterrupt):
        policy.move(holder)
    assert_all_on(holder, CPU)


def test_a_registered_value_is_rebuilt(policy, device):
    class Sealed:
        def __init__(self, x):
            self.get = lambda: x

    register_type(Sealed, lambda s: {"inner": s.get()}, rebuild=lambda _, p: Sealed(p["inner"]))
    source = Sealed([torch.ones(1)])
    assert policy.move(source).get()[0].device == device
    assert [each.path for each in policy.audit(source).findings] == ["Sealed.inner[0]"]


def test_a_registered_stateful_type_moves_only_the_parts_it_names(policy, device):
    class Cache(Holder):
        pass

    register_type(Cache, lambda c: {"hot": c.hot}, update=lambda c, parts: vars(c).update(parts))
    cache = Cache(hot=torch.ones(1), cold=torch.ones(1))
    assert policy.move(cache) is cache
    assert (cache.hot.device, cache.cold.device) == (device, CPU)
    with pytest.raises(PplDevicesError, match="__copy__"):
        policy.move(cache, copy=True)


def test_a_registration_needs_exactly_one_way_back():
    with pytest.raises(ValueError, match="exactly one of"):
        register_type(Holder, vars)


def test_every_adapted_class_still_exists_upstream():
    without_import_path = (type(Net().forward), type(copy), type(vars(Net)), torch.ScriptFunction)
    for name in set(adapted_names()) - set(map(qualified_name, without_import_path)):
        assert qualified_name(pkgutil.resolve_name(name)) == name
