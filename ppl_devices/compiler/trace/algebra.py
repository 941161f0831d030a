"""Removing arithmetic that a log density and its gradient do not need.

Distributions broadcast their parameters before they compute, and autograd multiplies by ones, signs
and twos. The results here are equal up to rounding. One that was not finite stays so, although a
NaN may become an infinity, unless a value was within a small factor of overflowing.
"""

from ppl_devices.compiler.trace._defer import defer_factors_and_broadcasts
from ppl_devices.compiler.trace._simplify import simplify
from ppl_devices.compiler.trace._sums import reorder_sums
from ppl_devices.compiler.trace.record import Trace


def simplify_algebra(trace: Trace) -> Trace:
    """`trace` must be pure and simplified. It is changed in place.

    Its outputs should be sums of terms, in which only the absolute error matters.
    """
    defer_factors_and_broadcasts(trace)
    reorder_sums(simplify(trace))
    return simplify(trace)
