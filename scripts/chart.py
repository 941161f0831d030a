"""Draw the README's chart from the sampling table in docs/performance.md: `make chart`."""

from itertools import takewhile
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
CHART = DOCS / "sampling-speed.svg"
# By the table's column: the label, the colour and the marker.
SERIES = {
    "NumPyro": ("NumPyro", "#d55e00", "D"),
    "nutpie": ("nutpie", "#777777", "s"),
    "ours": ("policy.sample", "#005a9c", "o"),
}
# By the end of the column's name.
PANELS = {"": "Call to result, compiling included", ", long": "Long run"}


def figures() -> dict[str, dict[str, float]]:
    """By model and column. An empty cell is a run that was stopped at its cap."""
    columns = [name + ending for ending in PANELS for name in SERIES]
    lines = (DOCS / "performance.md").read_text(encoding="utf-8").splitlines()
    start = next(n for n, line in enumerate(lines) if all(f"| {c} |" in line for c in columns))
    table = takewhile(lambda line: line.startswith("|"), lines[start:])
    header, _, *rows = ([cell.strip(" `") for cell in line.split("|")[1:-1]] for line in table)
    cells = {row[0]: dict(zip(header, row, strict=True)) for row in rows}
    return {
        model: {column: float(row[column].replace(",", "")) for column in columns if row[column]}
        for model, row in cells.items()
    }


def main() -> None:
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "chart"})
    found = figures()
    figure, panels = plt.subplots(1, 2, figsize=(9, 3.6), layout="constrained", sharey=True)
    for axes, (ending, title) in zip(panels, PANELS.items(), strict=True):
        for name, (label, colour, marker) in SERIES.items():
            speeds = [row.get(name + ending, float("nan")) for row in found.values()]
            axes.plot(speeds, list(found), marker, color=colour, label=label, markersize=7)
        axes.set(xscale="log", ylim=(len(found) - 0.5, -0.5))
        axes.set_title(title, fontsize="medium")
        axes.xaxis.set_major_formatter("{x:,g}")
        axes.tick_params(which="both", length=0)
        axes.grid(color="#e4e4e4")
        axes.spines[:].set_visible(False)
    figure.supxlabel("Effective draws per second on one CPU core (log scale)", fontsize="medium")
    figure.legend(handles=panels[0].lines, loc="outside upper center", ncols=3, frameon=False)
    # The figures go into the file, so that a test can tell when it is out of date.
    figure.savefig(CHART, metadata={"Description": str(found), "Date": None, "Creator": None})


if __name__ == "__main__":
    main()
