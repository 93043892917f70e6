"""Write what `run.py` and `cold.py` measured into docs/performance.md, as tables and a plot."""

import os
import platform
import re
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

DOCS = Path(__file__).resolve().parents[1] / "docs"
HEADER = (
    "Workload",
    "Cold",
    "Warm",
    "Peak",
    "Growth",
    "Peer",
    "Cold",
    "Warm",
    "Peak",
    "Cold ratio",
    "Warm ratio",
)
PACKAGES = "jax", "statsmodels", "glum", "scikit-learn", "python-crfsuite"


class Result(NamedTuple):
    label: str
    ours: tuple[float, float, float]
    """The seconds of the first call and of later ones, and the peak bytes."""
    growth: float
    peer: str
    theirs: tuple[float, float, float]
    floors: tuple[float | None, float]
    """The least ratios to reach, cold and warm."""

    @property
    def ratios(self):
        return self.theirs[0] / self.ours[0], self.theirs[1] / self.ours[1]


def seconds(value):
    return f"{value:.3g} s" if value >= 1 else f"{1e3 * value:.3g} ms"


def _cells(cold, warm, peak):
    return seconds(cold), seconds(warm), f"{peak / 1e9:.2f} GB"


def row(cells):
    return f"| {' | '.join(cells)} |"


def ratio(value, floor):
    return f"{value:.3g}×" + ("" if floor is None else f" ({'missed ' * (value < floor)}target {floor:g})")


def line(result):
    ours, theirs, ratios = (
        _cells(*result.ours),
        _cells(*result.theirs),
        map(ratio, result.ratios, result.floors),
    )
    return row([result.label, *ours, f"{result.growth:.1f}×", result.peer, *theirs, *ratios])


def _hardware():
    import jax

    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text(encoding="utf-8")) if info.exists() else None
    device = jax.devices()[0]
    card = "" if device.platform == "cpu" else f" and one {device.device_kind}"
    packages = ", ".join(f"{name} {version(name)}" for name in PACKAGES)
    processor = named[1] if named else platform.processor()
    software = f"Python {platform.python_version()}, {packages}"
    return f"Measured on {os.cpu_count()} cores ({processor}){card}, with {software}."


def plot(results, path):
    import matplotlib
    from matplotlib.figure import Figure

    axes = Figure(figsize=(8, 0.42 * len(results) + 0.9), layout="constrained").subplots()
    labels, places, workload = [], range(len(results)), ""
    for result in results:
        workload = workload if result.label == "The same" else result.label
        labels.append(f"{workload}\nagainst {result.peer}")
    for side, (name, colour) in enumerate({"cold": "#3b75af", "warm": "#ef8636"}.items()):
        at, ratios = [place + 0.36 * side - 0.18 for place in places], [own.ratios[side] for own in results]
        axes.barh(at, [value - 1 for value in ratios], 0.34, left=1, color=colour, label=name)
        axes.plot([own.floors[side] for own in results], at, "k|", markersize=10, label="target" * side)
    axes.set(xscale="log")
    axes.set_xlabel("times as fast as the peer")
    axes.set_xticks([0.1, 1, 10, 100], ["0.1", "1", "10", "100"])
    axes.set_yticks(places, labels, fontsize=8)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right", markerscale=0.6)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        axes.figure.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)


def replace(script, lines):
    """Replace the part of the page that this script writes."""
    page, marked = (
        DOCS / "performance.md",
        re.compile(rf"(?<=<!-- {script} -->\n).*?(?=<!-- end -->)", re.DOTALL),
    )
    page.write_text(
        marked.sub(lambda _: "\n".join([*lines, ""]), page.read_text(encoding="utf-8"), count=1),
        encoding="utf-8",
    )


def write(results):
    plot(results, DOCS / "speed.svg")
    table = [row(HEADER), row(["---"] * len(HEADER)), *map(line, results)]
    replace(
        "bench/run.py",
        [_hardware(), "", *table, "", "![The ratios of the table, beside their targets](speed.svg)"],
    )
