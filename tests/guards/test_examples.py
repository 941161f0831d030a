import runpy

import pytest


@pytest.mark.parametrize(
    ("example", "lines"),
    [
        ("half_precision", ["least norm: [2.0, -1.0, 0.0, 3.0]", "finite: True"]),
        ("large_batch", ["(2048, 32, 92, 280)", "unsplit call: True"]),
        ("rounding_or_bug", ["rounding: ", "mismatch: ", "in `x = x[:-1]`"]),
    ],
)
def test_an_example_shows_what_it_says(capsys, example, lines):
    runpy.run_module(example, run_name="__main__")
    printed = capsys.readouterr().out.replace("-0.0", "0.0")
    assert [line for line in lines if line not in printed] == []
