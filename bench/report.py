"""Write what `run.py` measured into docs/performance.md, as a table and a plot."""

import os
import platform
import re
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

DOCS = Path(__file__).resolve().parents[1] / "docs"
MARKED = re.compile(r"(?<=<!-- bench/run.py -->\n).*?(?=<!-- end -->)", re.DOTALL)
HEADER = "Workload", "Warm", "Cold", "Peak", "Growth", "Peer", "Warm", "Cold", "Peak", "Ratio", "Target"
PACKAGES = "jax", "statsmodels", "glum", "scikit-learn", "python-crfsuite"


class Result(NamedTuple):
    label: str
    ours: tuple[float, float, float]
    """The seconds of the first call and of later ones, and the peak bytes."""
    growth: float
    peer: str
    theirs: tuple[float, float, float]
    floor: float

    @property
    def ratio(self):
        return self.theirs[1] / self.ours[1]


def _seconds(value):
    return f"{value:.3g} s" if value >= 1 else f"{1e3 * value:.3g} ms"


def _cells(cold, warm, peak):
    return _seconds(warm), _seconds(cold), f"{peak / 1e9:.2f} GB"


def _row(cells):
    return f"| {' | '.join(cells)} |"


def line(result):
    ratio = f"{result.ratio:.3g}×" + " (missed)" * (result.ratio < result.floor)
    ours, theirs = _cells(*result.ours), _cells(*result.theirs)
    return _row(
        [result.label, *ours, f"{result.growth:.1f}×", result.peer, *theirs, ratio, f"{result.floor:g}×"]
    )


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
    axes.barh(
        places, [result.ratio - 1 for result in results], 0.5, left=1, color="#3b75af", label="measured"
    )
    axes.plot([result.floor for result in results], places, "k|", markersize=18, label="target")
    for place, result in enumerate(results):
        axes.text(1.08 * max(result.ratio, result.floor, 1), place, f"{result.ratio:.3g}×", va="center")
    axes.set(xscale="log", xlim=(0.7, 2 * max(max(result.ratio, result.floor) for result in results)))
    axes.set_xlabel("times as fast as the peer")
    axes.set_xticks([1, 3, 10, 30, 100], ["1", "3", "10", "30", "100"])
    axes.set_yticks(places, labels, fontsize=8)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right", markerscale=0.6)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        axes.figure.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)


def write(results):
    plot(results, DOCS / "speed.svg")
    table = [_row(HEADER), _row(["---"] * len(HEADER)), *map(line, results)]
    text = "\n".join(
        [_hardware(), "", *table, "", "![The ratios of the table, beside their targets](speed.svg)", ""]
    )
    page = DOCS / "performance.md"
    page.write_text(MARKED.sub(lambda _: text, page.read_text(encoding="utf-8")), encoding="utf-8")
