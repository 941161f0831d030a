"""A shape that depends on a model's variables is never taken for a constant."""

import numpy as np
import pytensor.tensor as pt
import pytest
import torch
from pytensor.graph.op import Op

from ppl_devices import PplDevicesError
from ppl_devices.core.placement import CPU, Placement
from ppl_devices.models.pymc.lowering.builder import Builder
from ppl_devices.models.pymc.lowering.graph import lower_graph

START, LATER = np.array([1.0, -2.0, 0.5]), np.array([0.25, 3.0, 4.0])
EXPRESSIONS = {
    "set the last": lambda w: w[w > 0][-1].set(0.0).sum(),
    "ones": lambda w: (pt.ones((w.argmax() + 1,)) * w[0]).mean(),
    "repeat": lambda w: pt.repeat(w, w.argmax() + 1).mean(),
    "batch": lambda w: pt.vectorize(pt.sort, "(n)->(n)")(pt.outer(w, w)[w > 0]).sum(),
    "inner graph": lambda w: pt.diag(w[w > 0]).mean(),
}


def lowered(w, output):
    builder = Builder(Placement(CPU, torch.float64))
    given = builder.input(torch.from_numpy(START))
    return builder.finish([given], lower_graph(builder, [output], {w: given}))


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_a_shape_may_change_after_the_start(name):
    w = pt.tensor(shape=(3,))
    output = EXPRESSIONS[name](w)
    (found,) = lowered(w, output)([torch.from_numpy(LATER)])
    assert found.item() == pytest.approx(output.eval({w: LATER}).item())


class Positives(Op):
    itypes = otypes = (pt.dvector,)

    def perform(self, node, inputs, outputs):
        outputs[0][0] = inputs[0][inputs[0] > 0]


def test_a_users_op_that_changes_its_shape_is_an_error():
    w = pt.dvector()
    program = lowered(w, Positives()(w).mean())
    with pytest.raises(PplDevicesError, match=r"Positives gave the shape \(2,\) .* now \(3,\)"):
        program([torch.from_numpy(LATER)])
