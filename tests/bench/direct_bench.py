"""How close the automatic choice between direct calls and the daemon comes to the better of the two."""

import argparse
import json
import os
import statistics
import tempfile

from daemons import moectl, serving

POLICIES = ("always", "never", "auto")


def tokens_per_second(policy: str, clients: int, pause_us: int, seconds: float) -> float:
    os.environ["MOED_DIRECT"] = policy
    flags = "--clients", clients, "--tokens", 1, "--think-us", pause_us, "--seconds", seconds
    return float(json.loads(moectl("bench", "--json", *flags))["tokens_per_second"])


def cell(clients: int, pause_us: int, options: argparse.Namespace) -> str:
    """A lone client has no trials to wait for."""
    seconds = dict.fromkeys(POLICIES, options.seconds / 3) | ({"auto": options.seconds} if clients > 1 else {})
    rounds = [[tokens_per_second(p, clients, pause_us, seconds[p]) for p in POLICIES] for _ in range(options.rounds)]
    merged = statistics.median(never / always for always, never, _ in rounds)
    chosen = statistics.median(auto / always for always, _, auto in rounds)
    return f"{merged:.2f}, {chosen / max(merged, 1):.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 2, 4, 8])
    parser.add_argument("--pauses", type=int, nargs="+", default=[200, 1000, 5000], help="in microseconds")
    parser.add_argument("--seconds", type=float, default=4.5, help="of each automatic run")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    print("| Clients |", *(f"Pauses of {pause / 1000:g} ms |" for pause in options.pauses))
    print("|---" * (1 + len(options.pauses)) + "|")
    with tempfile.TemporaryDirectory(prefix="moed-") as scratch:
        os.environ["MOED_SOCKET"] = f"{scratch}/sock"
        moectl("synth", "--shape", "granite-1b", "--layers", 24, "--format", "Q4_K_M", f"{scratch}/m.gguf")
        with serving("--model", f"{scratch}/m.gguf", "--direct", "cpu"):
            for clients in options.clients:
                print(f"| {clients} |", *(f"{cell(clients, pause, options)} |" for pause in options.pauses), flush=True)


if __name__ == "__main__":
    main()
