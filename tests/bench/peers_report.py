"""Turns the times of tests/python/bench_peers.py into tables, and into a plot beside the page that they go into."""

import argparse
import json
import re
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

Case = dict[str, Any]
Cell = Callable[[Case, str], str]  # formats a case for one of moed's formats

MARKS = re.compile(r"(?<=<!-- peers -->\n).*(?=<!-- /peers -->)", re.DOTALL)
PEERS = ("ggml", "transformers", "floor")


def ratio(case: Case, above: str, below: str) -> float:
    """The median over the pairs of calls on one problem."""
    pairs = zip(case["seconds"][above], case["seconds"][below], strict=True)
    return float(statistics.median(a / b for a, b in pairs))


def milliseconds(case: Case, engine: str) -> str:
    value = 1e3 * statistics.median(case["seconds"][engine])
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f}"


def series(cases: list[Case]) -> dict[tuple[str, str], list[Case]]:
    """By moed's format and ggml's."""
    found: dict[tuple[str, str], list[Case]] = {}
    for case in cases:
        for own in case["seconds"]:
            if own not in PEERS:
                found.setdefault((own, case["format"]), []).append(case)
    return found


def against(peer: str, spec: str) -> Cell:
    """The peer's time over moed's. The cell is empty if the peer was too slow to be timed."""
    return lambda case, own: format(ratio(case, peer, own), spec) if peer in case["seconds"] else ""


def batch(case: Case) -> str:
    return f"{case['tokens']} token{'s' * (case['tokens'] > 1)}{', skewed' * case['skewed']}"


def table(title: str, shapes: dict[str, list[Case]], cell: Cell, *, bf16_only: bool = False, ggml: bool = False) -> str:
    rows: list[list[str]] = []
    for shape, cases in shapes.items():
        for (own, theirs), line in series(cases).items():
            if bf16_only and own != "bf16":
                continue
            labels = {"Shape": shape}
            if not bf16_only:
                labels |= {"Weights": own.rstrip("*"), "Activations": "quantized" if own.endswith("*") else "exact"}
            if ggml:
                labels["ggml's weights"] = theirs + ", repacked" * line[0]["repacked"]
            rows = rows or [[*labels, *map(batch, line)]]
            rows.append([*labels.values(), *(cell(case, own) for case in line)])
    if not rows:
        return ""
    text = ["| " + " | ".join(row) + " |" for row in rows]
    return "\n".join([f"### {title}\n", text[0], "|---" * len(rows[0]) + "|", *text[1:]])


def report(shapes: dict[str, list[Case]]) -> str:
    cases = sum(shapes.values(), [])
    bandwidth, flops = (statistics.median(case[key] for case in cases) / 1e9 for key in ("bandwidth", "flops"))
    rounds = sorted(case["rounds"] for case in cases)
    parts = [
        f"In this run, {cases[0]['threads']} threads could read {bandwidth:.1f} GB/s and compute {flops:.0f} GFLOP/s. "
        f"Each case had {rounds[0]} to {rounds[-1]} rounds.",
        table("moed's time, in milliseconds", shapes, milliseconds),
        table("How many times as fast as ggml", shapes, against("ggml", ".2f"), ggml=True),
        table(
            "How many times as fast as transformers, in BF16", shapes, against("transformers", ".1f"), bf16_only=True
        ),
        table("Share of the machine's peak speed, in BF16", shapes, against("floor", ".0%"), bf16_only=True),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def plot(shapes: dict[str, list[Case]], path: Path) -> None:
    from matplotlib.figure import Figure  # type: ignore[import-not-found, unused-ignore]

    figure = Figure(figsize=(11, 3.8), layout="constrained")
    panels = figure.subplots(1, len(shapes), sharey=True, squeeze=False)[0]
    colours: dict[str, str] = {}
    for axes, (shape, cases) in zip(panels, shapes.items(), strict=True):
        for (own, theirs), line in series([case for case in cases if not case["skewed"]]).items():
            tokens, rounded = [case["tokens"] for case in line], own.endswith("*")
            axes.plot(
                tokens,
                [ratio(case, "ggml", own) for case in line],
                "o--" if rounded else "o-",
                markersize=3,
                color=colours.setdefault(own.rstrip("*"), f"C{len(colours)}"),
                label=f"{own.rstrip('*')}{', quantized' * rounded} / {theirs}",
            )
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set(title=shape, xlabel="tokens", xscale="log")
        axes.set_xticks(tokens, map(str, tokens))
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    panels[0].set(ylabel="speed of moed over ggml", ylim=(0, None))
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("times", type=Path)
    parser.add_argument("--into", type=Path, help="a page with <!-- peers --> and <!-- /peers --> lines")
    options = parser.parse_args()

    shapes: dict[str, list[Case]] = {}
    for case in map(json.loads, options.times.read_text().splitlines()):
        shapes.setdefault(case["shape"], []).append(case)
    text = report(shapes)
    print(text)
    if options.into:
        page, found = MARKS.subn(lambda _: text, options.into.read_text())
        assert found == 1, f"{options.into} has no place for the tables"
        options.into.write_text(page)
        plot(shapes, options.into.with_name("peers.png"))


if __name__ == "__main__":
    main()
