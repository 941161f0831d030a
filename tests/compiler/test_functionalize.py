"""Recording: a graph does what its function does, or the recording is refused."""

import copy
import math

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from ppl_devices.compiler.backends.replay import replay
from ppl_devices.compiler.errors import UntraceableError
from ppl_devices.compiler.trace.batch import batched
from ppl_devices.compiler.trace.functionalize import trace_pure

DATA = torch.tensor([1.0, -2.0, 3.0])
SPARSE = torch.eye(3).to_sparse()
RNN = torch.ones(1, 1, 1), [torch.ones(1, 1)] * 2, False, 1, 0.0, False, False


def write_through_a_view(x):
    y = x * 2
    head = y[:2]
    y.add_(1)
    head.mul_(3)
    return y + head.sum()


def write_after_a_read(x):
    y = x.exp()
    z = y + 1
    return y.mul_(2) + z


def write_that_keeps_its_dtype(x):
    return (x + 1).mul_(DATA.double().to(x.device))


def comparison_in_place(x):
    return (x + 1).gt_(1)


def write_to_the_input(x):
    return x.mul_(2) + (x * x).pow_(3)


def write_under_a_varying_mask(x):
    y = x.clone()
    y[x > 0] = 7.0
    return y


def reused_numpy_memory(x):
    array = np.ones(3, dtype=np.float32)
    first = x * torch.from_numpy(array).to(x.device)
    array[:] = 5
    return first + torch.from_numpy(array).to(x.device)


def branch_on_data(x):
    return x[DATA.to(x.device) > 0] * DATA.max().item() if DATA.sum() > 0 else x


def strided(x):
    return torch.stack([x, x * x]).T.sin().as_strided((2, 2), (1, 2), 1)


def out_argument(x):
    scale = torch.exp(DATA.to(x.device), out=x.new_empty(0))
    return torch.add(x, scale, out=x.new_empty(3)) * torch.cumsum(x, 0, out=torch.empty_like(x))


def mask_updated_in_place(x):
    active, total = torch.zeros_like(x, dtype=torch.bool), 0
    for level in (1.0, 0.0, -1.0):
        total = total + torch.where(active, x, 0.0)
        active |= x > level
    return total


def copy_under_a_varying_mask(x):
    rows, outside = torch.outer(x, x), x.abs() > 0.7
    result = rows.sin()
    result[outside] = rows[outside]
    return result


def sampled_integers_that_operators_use(x):
    best = x.argmax()
    picked = DATA.to(x.device)[best] * torch.nn.functional.one_hot(best, 3)
    return picked + best.int().contiguous().to(x.dtype) + torch.ones(()).to(best).expand_as(best)


def packed_with_fixed_lengths(x):
    packed = pack_padded_sequence(torch.outer(x, x), [3, 2, 1])
    return pad_packed_sequence(packed._replace(data=packed.data.sin()))[0]


@pytest.mark.parametrize(
    "function",
    [
        write_through_a_view,
        write_after_a_read,
        write_that_keeps_its_dtype,
        comparison_in_place,
        write_to_the_input,
        write_under_a_varying_mask,
        reused_numpy_memory,
        branch_on_data,
        strided,
        out_argument,
        mask_updated_in_place,
        copy_under_a_varying_mask,
        sampled_integers_that_operators_use,
        packed_with_fixed_lengths,
    ],
)
def test_a_batched_graph_matches_its_function_at_new_points(function, device):
    points = torch.randn(6, 3).to(device)
    trace = trace_pure(lambda x: [function(x)], [points[0]], [points[1]])
    expected = torch.stack([function(point.clone()) for point in points])
    before = points.clone()
    (found,) = replay(batched(replay(trace), [points * 0]))(points)
    torch.testing.assert_close(found.cpu(), expected.cpu())
    assert torch.equal(points, before)


def through_memory(x):
    buffer = torch.zeros(3)
    array = buffer.numpy()
    buffer.copy_(x)
    return x * float(array[0])


def caught(x):
    try:
        return x * math.exp(x[0])
    except Exception:
        return x


def clipped_through_data(x):
    y = x * 2
    y.data = y.data.clamp(max=99)
    return y


def ones(x):
    """They depend on x, though not at the points that are tried."""
    return (x > -99).long()


def ctc(x):
    log_probs, targets = DATA.expand(3, 1, 3), torch.ones(1, 1, dtype=torch.int64)
    return torch.ctc_loss(log_probs, targets, ones(x)[:1].int(), targets[0])


def mask_changed_in_between(x):
    y, mask = x * 2, x > -99
    selected = x[mask]
    mask.copy_(mask.flip(0))
    y[mask] = selected
    return y


def write_through_a_sampled_index(x):
    y = torch.outer(x, x)
    y[x.argmax()].zero_()
    return y


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x[0] > -99 else -x, "branches"),
        (lambda x: x * max(x[0], x[1]), "branches"),
        (lambda x: x * torch.equal(x, DATA), "branches"),
        (lambda x: x * DATA[(x[0] > 9).long().item()], "item"),
        (caught, "float"),
        (lambda x: x * x.tolist()[0], "Python list"),
        (lambda x: torch.tensor([x[0], x[1]]), "Python list"),
        # These have the same value at both points, so only seeing the read can find them out.
        (lambda x: x + torch.tensor(data=[x[0] > 99]), "Python list"),
        (lambda x: x + torch.Tensor([x[0] > 99]), "Python list"),
        (lambda x: x + torch.LongTensor([(x[0] > 99).long()]), "Python list"),
        (lambda x: DATA[None][0, [(x[0] > 99).long(), 1]], "Python list"),
        (lambda x: x + copy.deepcopy(x[0] > 99), "deepcopy"),
        (clipped_through_data, r"\.data"),
        (lambda x: torch.from_numpy(np.sin(x.numpy())), "NumPy"),
        (lambda x: x[x > -99], "shape"),
        (lambda x: x * len(x[x > -99]), "shape"),
        (mask_changed_in_between, "shape"),
        (write_through_a_sampled_index, "writes through"),
        (lambda x: x.unique(), "shape"),
        (lambda x: torch.tensor_split(DATA, ones(x))[0], "tensor_split"),
        (lambda x: x.tensor_split(tensor_indices_or_sections=ones(x))[0], "tensor_split"),
        (lambda x: pack_padded_sequence(DATA[None], ones(x)).data, "shape"),
        (lambda x: pad_packed_sequence(PackedSequence(DATA, ones(x)))[0], "_pad_packed"),
        (lambda x: torch.rnn_tanh(DATA[:, None], ones(x), *RNN)[0], "rnn_tanh"),
        (ctc, "shape"),
        (lambda x: torch.sparse.mm(SPARSE * x[0], x[:, None]), "sparse"),
        (lambda x: (x * 2)[:1].as_strided((2,), (1,)), "as_strided"),
        (lambda x: x + torch.randn(3), "random"),
        (lambda x: x + np.random.rand(), "NumPy's generator"),
        (through_memory, "differs between runs"),
    ],
)
def test_what_a_graph_would_miss_is_refused_with_its_line(function, message):
    with pytest.raises(UntraceableError, match=rf"{message}.*test_functionalize.py:\d+"):
        trace_pure(lambda x: [function(x)], [DATA + 1], [DATA * 3])


def test_work_on_data_alone_is_done_once():
    trace = trace_pure(lambda x: [x * (DATA - DATA.mean()).exp()], [DATA], [DATA * 2])
    assert len(trace.operations) == 1
    torch.testing.assert_close(trace.constants, [(DATA - DATA.mean()).exp()])
