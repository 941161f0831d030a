"""Draw the README's chart from the sampling table in docs/performance.md: `make chart`."""

from itertools import takewhile
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
CHART = DOCS / "sampling-speed.svg"
# By the table's column: the label, the colour and the marker.
SERIES = {
    "Pyro, estimated": ("Pyro (estimated)", "#777777", "s"),
    "NumPyro": ("NumPyro", "#d55e00", "D"),
    "cold": ("policy.sample, empty cache", "#56b4e9", "^"),
    "warm": ("policy.sample", "#005a9c", "o"),
}


def figures() -> dict[str, dict[str, float]]:
    """By model and column. Models on which a peer was cut short, marked `*`, are left out."""
    lines = (DOCS / "performance.md").read_text(encoding="utf-8").splitlines()
    start = next(n for n, line in enumerate(lines) if all(f"| {c} |" in line for c in SERIES))
    table = takewhile(lambda line: line.startswith("|"), lines[start:])
    header, _, *rows = ([cell.strip(" `") for cell in line.split("|")[1:-1]] for line in table)
    return {
        row[0]: {column: float(row[header.index(column)].replace(",", "")) for column in SERIES}
        for row in rows
        if "*" not in "".join(row)
    }


def main() -> None:
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "chart"})
    found = figures()
    figure, axes = plt.subplots(figsize=(8, 3.3), layout="constrained")
    for column, (label, colour, marker) in SERIES.items():
        speeds = [row[column] for row in found.values()]
        axes.plot(speeds, list(found), marker, color=colour, label=label, markersize=7)
    axes.set(xscale="log", ylim=(len(found) - 0.5, -0.5))
    axes.set_xlabel("Effective draws per second on one CPU core, compiling included (log scale)")
    axes.xaxis.set_major_formatter("{x:,g}")
    axes.tick_params(which="both", length=0)
    axes.grid(color="#e4e4e4")
    axes.spines[:].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(SERIES), frameon=False, handletextpad=0)
    # The figures go into the file, so that a test can tell when it is out of date.
    figure.savefig(CHART, metadata={"Description": str(found), "Date": None, "Creator": None})


if __name__ == "__main__":
    main()
