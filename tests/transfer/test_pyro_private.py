"""Each private name of Pyro that the package uses is still there, and means what it did."""

import pydoc
import threading

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import (
    MCMC,
    NUTS,
    JitTrace_ELBO,
    JitTraceEnum_ELBO,
    Predictive,
    TraceGraph_ELBO,
    autoguide,
)
from pyro.infer.mcmc.util import initialize_model
from pyro.infer.reparam import LocScaleReparam
from pyro.nn import PyroModule, PyroParam
from pyro.ops.packed import pack
from pyro.poutine.messenger import Messenger
from torch.distributions import constraints

from ppl_devices.models.pyro.forward.handlers import fixed_rows
from ppl_devices.transfer import pyro_private as private


def model(y=None, *, scale=1.0):
    mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
    pyro.sample("y", dist.Normal(mean, scale), obs=y)


def test_the_store_and_its_tables():
    store = pyro.get_param_store()
    pyro.param("scale", torch.ones(2), constraint=constraints.positive)
    tensor = private.stored_tensors(store)["scale"]
    assert private.global_store() is store
    assert tensor.tolist() == [0, 0]
    assert private.stored_constraints(store) == {"scale": constraints.positive}
    assert private.stored_names(store)[tensor] == "scale"


def test_a_parameter_notes_its_subsample():
    with pyro.plate("rows", 5, subsample_size=2) as rows:
        pyro.param("local", torch.zeros(5), event_dim=0)
    noted = getattr(pyro.param("local").unconstrained(), private.SUBSAMPLED_ROWS)
    assert torch.equal(noted[-1], rows)


def test_baselines_have_their_prefix():
    def guide():
        infer = {"baseline": {"use_decaying_avg_baseline": True}}
        pyro.sample("z", dist.Bernoulli(pyro.param("p", torch.tensor(0.5))), infer=infer)

    TraceGraph_ELBO().loss_and_grads(lambda: pyro.sample("z", dist.Bernoulli(0.3)), guide)
    assert private.BASELINE_PREFIX + "z" in pyro.get_param_store()


def test_the_handler_stack_and_its_protocol():
    calls = []

    class Listener(Messenger):
        def _pyro_note(self, site):
            calls.append("before")

        def _pyro_post_note(self, site):
            calls.append("after")

    with Listener() as outer, Listener() as inner:
        assert private.handler_stack() == [outer, inner]
    private.process(outer, {"type": "note"})
    private.postprocess(outer, {"type": "note"})
    assert calls == ["before", "after"]


def test_what_sites_carry():
    def mixture():
        with pyro.plate("rows", 3):
            z = pyro.sample("z", dist.Bernoulli(0.5), infer={"enumerate": "parallel"})
            pyro.deterministic("twice", 2 * z)

    trace = poutine.trace(poutine.enum(mixture, first_available_dim=-2)).get_trace()
    trace.symbolize_dims()
    z, twice, rows = (trace.nodes[name] for name in ("z", "twice", "rows"))
    assert type(rows["fn"]) is pydoc.locate(private.PLATE_INDICES)
    assert private.is_deterministic(twice)
    assert not private.is_deterministic(z)
    assert (private.enumeration_dim(z), private.enumeration_dim(twice)) == (-2, None)
    assert list(private.enumeration_ids(z)) == [-2]
    assert getattr(pack(torch.ones(3), {-1: "a"}), private.PACKED_DIMS) == "a"
    assert private.distribution_mask(dist.Normal(0.0, 1.0).mask(False)) is False


def test_predictive_names_its_plate():
    trace = Predictive(model, num_samples=2).get_vectorized_trace()
    assert trace.nodes["y"]["cond_indep_stack"][0].name == private.PREDICTIVE_PLATE


def test_what_modules_and_guides_keep():
    module = PyroModule(name="net")
    module.scale = PyroParam(torch.ones(1), constraint=constraints.positive)
    assert private.module_name(module) == "net"
    assert private.declared_params(module)["scale"][0] is constraints.positive
    assert not private.module_context(module).used
    assert private.MODULE_PRIORS in vars(module)
    assert not private.has_local_parameters(module)
    with pyro.settings.context(module_local_params=True):
        assert private.has_local_parameters(PyroModule())
    assert callable(getattr(autoguide.AutoNormalMessenger(model), private.GUIDE_SITE_PARAMS))
    assert all(hasattr(autoguide.AutoContinuous, name) for name in private.GUIDE_SETUP_METHODS)


@pytest.mark.parametrize("kind", ["AutoNormal", "AutoGaussian", "AutoStructured"])
def test_a_guide_is_set_up_without_a_call(kind):
    guide = getattr(autoguide, kind)(model)
    assert getattr(guide, private.GUIDE_MODEL) == (guide.model,)
    private.set_up_prototype(guide)
    private.create_plates(guide)
    assert set(private.guide_sites(guide)) == {"mean", "y"}


def test_an_optimiser_is_started_without_a_step():
    optim, parameter = pyro.optim.Adam({"lr": 0.5}, {"clip_norm": 2}), torch.ones(1)
    assert private.optimizer_arguments(optim, parameter) == {"lr": 0.5}
    assert private.clip_arguments(optim, parameter) == {"clip_norm": 2}
    assert private.start_optimizer(optim, parameter).param_groups[0]["lr"] == 0.5
    optim.set_state({"later": {}})
    assert private.pending_states(optim) == {"later": {}}


def test_jit_caches_have_their_names():
    code = JitTrace_ELBO.loss_and_surrogate_loss, JitTraceEnum_ELBO.differentiable_loss
    assert all(set(private.JIT_LOSSES) & set(each.__code__.co_names) for each in code)
    maker = initialize_model(model)[1].__self__
    assert type(maker) is pydoc.locate(private.POTENTIAL_MAKER)
    assert hasattr(maker, private.JIT_POTENTIAL)


def test_what_an_mcmc_keeps():
    kernel, y = NUTS(model, max_tree_depth=2), torch.tensor(1.0)
    mcmc = MCMC(kernel, 2, 0, disable_progbar=True)
    mcmc.run(y, scale=2.0)
    assert private.mcmc_samples(mcmc)["mean"].shape == (1, 2)
    assert "divergences" in private.mcmc_diagnostics(mcmc)[0]
    assert (private.mcmc_args(mcmc), private.mcmc_kwargs(mcmc)) == ((y,), {"scale": 2.0})
    assert private.kernel_adapter(kernel).target_accept_prob == 0.8
    assert private.max_tree_depth(kernel) == 2
    assert private.runs_in_this_process(mcmc)


def test_a_plate_in_another_thread_still_subsamples():
    sizes = []

    def note_size():
        sizes.append(len(pyro.plate("rows", 10, subsample_size=3).indices))

    with fixed_rows({}, all_rows=True):
        note_size()
        other = threading.Thread(target=note_size)
        other.start()
        other.join()
    note_size()
    assert sizes == [10, 3, 3]


def test_an_auxiliary_site_can_tell_what_is_being_reparameterised():
    seen = {}

    class Listener(Messenger):
        def _pyro_sample(self, site):
            seen[site["name"]] = private.being_reparameterised()

    with Listener(), poutine.reparam(config={"mean": LocScaleReparam(0.0)}):
        model()
    assert seen == {"mean_decentered": ["mean"], "mean": [], "y": []}
