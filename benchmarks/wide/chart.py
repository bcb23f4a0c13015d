"""Each case's ratio against its size."""

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from benchmarks.wide.cases import INTERFACES

MARKERS = "osD^vPX<"


def save_chart(results, target, title, path):
    figure = Figure(figsize=(9, 5), layout="constrained")
    axes = figure.subplots()
    for interface, marker in zip(INTERFACES, MARKERS, strict=True):
        own = [result for result in results if result.interface == interface]
        sizes, ratios = [result.size for result in own], [result.ratio for result in own]
        axes.scatter(sizes, ratios, s=36, marker=marker, label=interface, alpha=0.85, linewidths=0)
    axes.axhline(1, color="0.2", linewidth=1, label="as fast as the peer")
    axes.axhline(target, color="0.5", linewidth=1, linestyle="--", label=f"target, {target}x")
    axes.set(xscale="log", yscale="log", xlabel="values scored", title=title)
    axes.set_ylabel("times faster than the fastest peer")
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}x"))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="0.92")
    axes.set_axisbelow(True)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, dpi=130)
