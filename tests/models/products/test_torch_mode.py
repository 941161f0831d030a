import pyro
import pyro.distributions as dist
import pytest
import torch

from ppl_devices import DevicePolicy, PplDevicesError

pytestmark = pytest.mark.filterwarnings("ignore:Sparse CS. tensor support")
DENSE = torch.tensor([[1.0, 0.0], [0.0, 2.0]])


def mode_with(doubled):
    def model(x):
        beta = pyro.sample("beta", dist.Normal(torch.zeros(2), 1.0).to_event(1))
        pyro.sample("y", dist.Normal(doubled(x) @ beta, 1.0).to_event(1), obs=torch.ones(2))

    return DevicePolicy("cpu").find_map(model, (DENSE.to_sparse(),), progress=False).values["beta"]


def through_values(x):
    matrix = x.to_sparse_csr()
    matrix.values().mul_(2)
    return matrix


@pytest.mark.parametrize(
    "doubled", [lambda x: x.double().mul_(2), lambda x: x.t().coalesce().mul_(2), through_values]
)
def test_a_write_that_the_products_would_miss_is_refused(doubled):
    with pytest.raises(PplDevicesError, match="changes a sparse matrix in place"):
        mode_with(doubled)


def test_a_models_own_copy_may_be_changed_in_place():
    found = mode_with(lambda x: x.clone().coalesce().mul_(2))
    assert found.tolist() == pytest.approx([2 / 5, 4 / 17])
