"""Turns the times of tests/python/bench_peers.py into tables, and into a plot beside the page that they go into."""

import argparse
import json
import re
import statistics
from pathlib import Path
from typing import Any

Case = dict[str, Any]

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


def against_ggml(case: Case, own: str) -> str:
    speed = ratio(case, "ggml", own)
    missed = not own.endswith("*") and speed < (2 if case["tokens"] >= 64 else 1.1)
    return f"{milliseconds(case, own)} ({'**' * missed}{speed:.2f}{'**' * missed})"


def against_floor(case: Case) -> str:
    share = ratio(case, "floor", "bf16")
    missed = case["tokens"] <= 512 and share < (0.7 if case["tokens"] >= 64 else 0.85)
    return f"{'**' * missed}{share:.0%}{'**' * missed}"


def against_transformers(case: Case) -> str:
    return f"{ratio(case, 'transformers', 'bf16'):.1f}" if "transformers" in case["seconds"] else ""


def table(shape: str, cases: list[Case]) -> str:
    lines = series(cases)
    first = next(iter(lines.values()))
    rows = [[shape, "ggml's", *(f"{case['tokens']}{', skewed' * case['skewed']}" for case in first)]]
    for (own, theirs), line in lines.items():
        name = f"`{own.rstrip('*')}`{', quantized' * own.endswith('*')}"
        rows.append([name, theirs + ", repacked" * line[0]["repacked"], *(against_ggml(case, own) for case in line)])
        if own == "bf16":
            rows.append(["Its floor / its time", "", *map(against_floor, line)])
            rows.append(["transformers' time / its own", "", *map(against_transformers, line)])
    text = ["| " + " | ".join(row) + " |" for row in rows]
    return "\n".join([text[0], "|---" * len(rows[0]) + "|", *text[1:]])


def report(shapes: dict[str, list[Case]]) -> str:
    cases = sum(shapes.values(), [])
    bandwidth, flops = (statistics.median(case[key] for case in cases) / 1e9 for key in ("bandwidth", "flops"))
    rounds = sorted(case["rounds"] for case in cases)
    head = (
        f"{cases[0]['threads']} threads read {bandwidth:.1f} GB/s and did {flops:.0f} GFLOP/s. "
        f"A case had {rounds[0]} to {rounds[-1]} rounds."
    )
    return "\n\n".join([head, *(table(shape, own) for shape, own in shapes.items())]) + "\n"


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
