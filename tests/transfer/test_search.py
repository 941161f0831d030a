"""What the search of closures finds, the paths that checkpoints store, and its limits."""

import functools
import types

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from ppl_devices import PplDevicesWarning
from ppl_devices.checkpoint.modules import ModuleIndex
from ppl_devices.compiler.errors import UntraceableError
from ppl_devices.transfer.python_state import PythonState, requiring_fixed_state

SHARED = nn.Linear(1, 1, bias=False)
SETTINGS = types.ModuleType("settings")
SETTINGS.head = nn.Linear(1, 1, bias=False)


def everywhere():
    """A model with a layer in each kind of place."""
    inner, given, default, listed = (nn.Linear(1, 1, bias=False) for _ in range(4))
    table = {"layers": [listed]}

    class Holder:
        def __init__(self):
            self.net = nn.Sequential(nn.Linear(1, 1, bias=False))

        def run(self):
            return self.net, SHARED

    method = Holder().run

    def model(first, second=default):
        return inner, table, method, SETTINGS.head

    return functools.partial(model, given)


def test_modules_have_the_paths_of_format_1():
    assert list(ModuleIndex(everywhere()).tensors()) == [
        "weight",
        "<inner>.weight",
        "<head>.weight",
        "<second>.weight",
        "<SHARED>.weight",
        '<table>["layers"][0].weight',
        "<method>.net.0.weight",
    ]


def test_tensors_have_the_paths_of_format_1():
    assert list(PythonState({"model": everywhere()}).tensors) == [
        "model.inner._parameters['weight']",
        "SETTINGS.head._parameters['weight']",
        "model.args[0]._parameters['weight']",
        "model.func.__defaults__[0]._parameters['weight']",
        "SHARED._parameters['weight']",
        "model.table['layers'][0]._parameters['weight']",
        "model.method.__self__.net._modules['0']._parameters['weight']",
    ]


@pytest.mark.slow
@given(
    size=st.sampled_from([1, 1000, 1001, 3000]),
    place=st.floats(0, 1),
    is_dict=st.booleans(),
    is_nested=st.booleans(),
)
def test_a_change_is_seen_unless_the_search_says_that_it_was_cut_short(
    size, place, is_dict, is_nested
):
    items = [[0] if is_nested else 0 for _ in range(size)]
    state, index = dict(enumerate(items)) if is_dict else items, int(place * (size - 1))
    before = PythonState({"model": lambda: state})
    assert (before.cut_short_at is not None) == (is_nested and size > 1000)
    changed = before.watch()
    assert changed() is None
    if is_nested:
        state[index][0] += 1
    else:
        state[index] += 1
    if before.cut_short_at is None:
        assert "state" in changed()
        assert "state" in before.difference(PythonState({"model": lambda: state}))


@pytest.mark.slow
def test_too_many_objects_give_a_warning_that_says_where():
    rows = [[(float(i),) for i in range(300)] for _ in range(200)]
    with pytest.warns(PplDevicesWarning, match=r"Python .* cut short at `rows\["):
        PythonState({"rows": rows, "data": torch.zeros(10**5)}).warn_if_cut_short()


def test_a_change_during_a_recording_is_refused_with_its_line():
    settings = types.SimpleNamespace(rate=0.1, counts={"steps": 0})

    def model(is_counted):
        rate = settings.rate
        settings.counts["steps"] += is_counted
        return rate

    with requiring_fixed_state({"model": model}):
        model(False)
    message = rf"counts\['steps'\]` changes .*test_search.py:{model.__code__.co_firstlineno + 2}$"
    with pytest.raises(UntraceableError, match=message), requiring_fixed_state({"model": model}):
        model(True)
