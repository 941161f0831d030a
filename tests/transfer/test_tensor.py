import decimal

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from ppl_devices import DevicePolicy, PplDevicesError

pytestmark = pytest.mark.filterwarnings("error:The given NumPy array")
DTYPES = ["?", "i1", "u1", ">i2", "<u2", ">u4", "i8", "f2", ">f4", "<f8", ">f8", ">c16"]


@given(st.data(), st.sampled_from(DTYPES), st.booleans())
def test_any_numpy_array_arrives_with_its_values(policy, data, dtype, writeable):
    array = data.draw(arrays.arrays(dtype, arrays.array_shapes(min_dims=0, min_side=0)))
    array = np.asarray(array[data.draw(arrays.basic_indices(array.shape))]).T
    array.flags.writeable = writeable
    tensor = policy.tensor(array)
    assert tensor.device == policy.device
    assert tensor.is_floating_point() == (array.dtype.kind == "f")
    np.testing.assert_array_equal(tensor.cpu().numpy(), array)


def test_the_result_never_shares_memory():
    array = np.zeros(2)
    DevicePolicy("cpu").tensor(array).add_(1)
    assert array.tolist() == [0, 0]


NAN = float("nan")
CASES = {
    "python floats": ([[0.5, 1]], torch.float32, [[0.5, 1]]),
    "python integers": (range(2), torch.int64, [0, 1]),
    "number": (True, torch.bool, True),
    "None among floats": ([0.5, None], torch.float32, [0.5, NAN]),
    "tensors": ([torch.ones(1), torch.zeros(1)], torch.float32, [[1], [0]]),
    "record field": (np.array([(1, 0.5)], dtype="i1,f8")["f1"], torch.float64, [0.5]),
    "masked": (np.ma.array([0.5, 1.0], mask=[0, 1]), torch.float64, [0.5, NAN]),
    "uint64": (np.array([2**62], np.uint64), torch.int64, [2**62]),
    "nullable integers": (pd.Series([1, 2**60 + 1], dtype="Int64"), torch.int64, [1, 2**60 + 1]),
    "nullable floats": (pd.array([0.5, None], dtype="Float32"), torch.float32, [0.5, NAN]),
    "nullable booleans": (pd.Series([True], dtype="boolean"), torch.bool, [True]),
    "categories": (pd.Categorical(["b", "a", "b"]), torch.int64, [1, 0, 1]),
    "index": (pd.RangeIndex(2), torch.int64, [0, 1]),
    "decimals": (pd.Series([decimal.Decimal("0.5")]), torch.float64, [0.5]),
    "integer frame": (pd.DataFrame({"a": [3], "b": pd.Categorical(["x"])}), torch.int64, [[3, 0]]),
    "mixed frame": (
        pd.DataFrame({"a": [3], "b": [0.5], "c": [True]}),
        torch.float64,
        [[3, 0.5, 1]],
    ),
}


@pytest.mark.parametrize(("data", "dtype", "values"), CASES.values(), ids=CASES)
def test_data_as_people_hold_it(policy, data, dtype, values):
    expected = torch.tensor(values, dtype=dtype, device=policy.device)
    torch.testing.assert_close(policy.tensor(data), expected, rtol=0, atol=0, equal_nan=True)


def test_the_policys_dtype_applies_to_floats_only_and_loses_no_digits(device):
    policy = DevicePolicy(device, torch.float64)
    assert policy.tensor([0.1]).item() == 0.1
    assert policy.tensor(np.ones(1, np.int32)).dtype == torch.int32


@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "lil", "dok", "dia", "bsr", "frame"])
def test_a_sparse_matrix_becomes_csr(policy, layout):
    matrix = sp.coo_array(([1, 2, 4], ([0, 0, 1], [2, 2, 0])), shape=(3, 3))
    given = (
        pd.DataFrame.sparse.from_spmatrix(matrix) if layout == "frame" else matrix.asformat(layout)
    )
    tensor = policy.tensor(given)
    assert (tensor.layout, tensor.device, tensor.dtype) == (
        torch.sparse_csr,
        policy.device,
        torch.int64,
    )
    assert tensor.cpu().to_dense().tolist() == [[0, 0, 3], [4, 0, 0], [0, 0, 0]]


def test_a_sparse_frame_of_floats_has_zeros_or_gaps_where_pandas_shows_them(policy):
    frame = pd.DataFrame.sparse.from_spmatrix(sp.csr_array([[0.0, 2.0], [1.0, 0.0]]))
    np.testing.assert_array_equal(policy.tensor(frame).cpu().to_dense(), frame.to_numpy())


def corrupt():
    matrix = sp.csr_array(np.eye(2))
    matrix.indices[0] = 7
    return matrix


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (pd.DataFrame({"age": [1], "town": ["Ayr"]}), "text in column 'town'"),
        (pd.Series(["a", None], name="town", dtype=object), "text in column 'town'"),
        (pd.DataFrame({"x": [0.5] * 2, "n": pd.array([1, None])}), "1 missing of 2 in column 'n'"),
        (pd.Series(pd.Categorical(["a", None]), name="group"), "missing.*column 'group'"),
        (pd.DataFrame({"day": pd.to_datetime(["2020-01-01"])}), "dates.*column 'day'"),
        (pd.DataFrame({"id": [2**60 + 1], "x": [0.5]}), "column 'id' are too large"),
        ([1, None], "missing"),
        ([[1], [1, 2]], "differ in length"),
        ([1.0, torch.ones((), requires_grad=True)], "all or none of them tensors"),
        (pd.MultiIndex.from_tuples([(1, "a")], names=["n", "town"]), "text in column 'town'"),
        ([2**70], "64 signed bits"),
        ("12", "text"),
        ({"x": [1]}, "policy.move"),
        (corrupt(), "corrupt"),
    ],
)
def test_what_is_not_numbers_is_named(policy, data, message):
    with pytest.raises(PplDevicesError, match=message):
        policy.tensor(data)
