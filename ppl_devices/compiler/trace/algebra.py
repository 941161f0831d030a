"""Removing arithmetic that a log density and its gradient do not need.

Distributions broadcast their parameters before they compute, and autograd multiplies by ones, signs
and twos. The results here are equal up to rounding. A result that was not finite stays so, although
NaN and infinity may swap. Only where a value nearly overflows can one form be finite and the other
not.
"""

from ppl_devices.compiler.trace._defer import defer_factors_and_broadcasts
from ppl_devices.compiler.trace._simplify import simplify
from ppl_devices.compiler.trace._sums import reorder_sums
from ppl_devices.compiler.trace.record import Trace


def simplify_algebra(trace: Trace) -> Trace:
    """`trace` must be pure and simplified. It is changed in place.

    A sum near zero may lose relative accuracy, which a log density and its gradient can bear.
    """
    defer_factors_and_broadcasts(trace)
    reorder_sums(simplify(trace))
    return simplify(trace)
