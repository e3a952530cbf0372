"""Turns the times of tests/python/bench_peers.py into tables, and into a plot beside the page that they go into."""

import argparse
import json
import re
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

Case = dict[str, Any]

MARKS = re.compile(r"(?<=<!-- peers -->\n).*(?=<!-- /peers -->)", re.DOTALL)
PEERS = {"ik": "ik_llama.cpp", "ggml": "ggml", "transformers": "transformers"}
PATHS = (" direct", " socket")


class Series(NamedTuple):
    shape: str
    weights: str
    activations: str


def read_series(path: Path) -> dict[Series, list[Case]]:
    found: dict[Series, list[Case]] = {}
    for case in map(json.loads, path.read_text().splitlines()):
        for engine in case["seconds"]:
            if engine.endswith(PATHS[0]):
                found.setdefault(Series(case["shape"], case["format"], engine.split()[0]), []).append(case)
    return found


def speedup(case: Case, own: str, peer: str) -> float:
    """The median over the pairs of calls on one problem. A slow peer has had only the first problems."""
    pairs = zip(case["seconds"][peer], case["seconds"][own], strict=False)
    return float(statistics.median(theirs / ours for theirs, ours in pairs))


def milliseconds(case: Case, activations: str) -> str:
    value = 1e3 * statistics.median(case["seconds"][activations + PATHS[0]])
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f}"


def against(peer: str, paths: tuple[str, ...], digits: int) -> Callable[[Case, str], str]:
    return lambda case, activations: ", ".join(
        f"{speedup(case, activations + path, peer):.{digits}f}" for path in paths if peer in case["seconds"]
    )


def batch(case: Case) -> str:
    return f"{case['tokens']} token{'s' * (case['tokens'] > 1)}{', skewed' * case['skewed']}"


def table(title: str, series: dict[Series, list[Case]], cell: Callable[[Case, str], str]) -> str:
    """Rows without a figure are left out, and so is a table without rows."""
    heading = ["Shape", "Weights", "Activations", *map(batch, next(iter(series.values())))]
    cells = {key: [cell(case, key.activations) for case in cases] for key, cases in series.items()}
    rows = ["| " + " | ".join([*key, *row]) + " |" for key, row in cells.items() if any(row)]
    top = [f"### {title}\n", "| " + " | ".join(heading) + " |", "|---" * len(heading) + "|"]
    return "\n".join(top + rows) if rows else ""


def report(series: dict[Series, list[Case]]) -> str:
    tables = [
        table("moed's time for a direct call, in milliseconds", series, milliseconds),
        table("Speed over ik_llama.cpp's: direct, and through the socket", series, against("ik", PATHS, 2)),
        table("Speed over ggml's: direct, and through the socket", series, against("ggml", PATHS, 2)),
        table("Speed over transformers', direct", series, against("transformers", PATHS[:1], 1)),
    ]
    return "\n\n".join(filter(None, tables)) + "\n"


def plot(series: dict[Series, list[Case]], path: Path) -> None:
    """Shows the kernels against the fastest peer that was timed."""
    from matplotlib.figure import Figure  # type: ignore[import-not-found, unused-ignore]

    peer = next(name for name in PEERS if name in next(iter(series.values()))[0]["seconds"])
    shapes = list(dict.fromkeys(key.shape for key in series))
    figure = Figure(figsize=(11, 3.8), layout="constrained")
    panels = figure.subplots(1, len(shapes), sharey=True, squeeze=False)[0]
    colours: dict[str, str] = {}
    for key, cases in series.items():
        axes, label = panels[shapes.index(key.shape)], key.weights + ", exact" * (key.activations == "exact")
        points = {
            case["tokens"]: speedup(case, key.activations + PATHS[0], peer)
            for case in cases
            if peer in case["seconds"] and not case["skewed"]
        }
        colour = colours.setdefault(label, f"C{len(colours)}")
        axes.plot(list(points), list(points.values()), "o-", markersize=3, color=colour, label=label)
        axes.set(title=key.shape, xlabel="tokens", xscale="log")
        axes.set_xticks(list(points), map(str, points))
    for axes in panels:
        axes.axhline(1, color="black", linewidth=0.8)
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    panels[0].set(ylabel=f"speed of moed over {PEERS[peer]}", ylim=(0, None))
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("times", type=Path)
    parser.add_argument("--into", type=Path, help="a page with <!-- peers --> and <!-- /peers --> lines")
    options = parser.parse_args()

    series = read_series(options.times)
    text = report(series)
    print(text)
    if options.into:
        page, found = MARKS.subn(lambda _: text, options.into.read_text())
        assert found == 1, f"{options.into} has no place for the tables"
        options.into.write_text(page)
        plot(series, options.into.with_name("peers.png"))


if __name__ == "__main__":
    main()
