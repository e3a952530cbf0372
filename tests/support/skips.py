#!/usr/bin/env python3
"""Lists the tests that a run of Meson skipped, with those inside pytest and Check, which Meson takes for passed."""

import argparse
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

# pytest -ra and report_skipped() of runner.h print such lines.
SKIP_LINE = re.compile(r"^SKIPPED \[(\d+)\] (.*)$", re.MULTILINE)

# No setting of the machine makes up for an instruction set that its processor lacks.
NEEDS_A_PROCESSOR = re.compile(r"\bbackend (avx|neon)[-\w]*$")


class Skip(NamedTuple):
    program: str
    tests: int
    reason: str


def skips_of(result: dict[str, Any]) -> Iterator[Skip]:
    output = result.get("stdout", "") + result.get("stderr", "")
    if result["result"] == "SKIP":
        yield Skip(result["name"], 1, output.strip().rpartition("\n")[2])
    else:
        yield from (Skip(result["name"], int(count), reason) for count, reason in SKIP_LINE.findall(output))


def main() -> int | str:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path, help="Meson's testlog.json")
    parser.add_argument("--forbid", action="store_true", help="fail for a skip that the processor does not explain")
    options = parser.parse_args()

    results = [json.loads(line) for line in options.log.read_text().splitlines()] if options.log.exists() else []
    if not results:
        return "No test ran."
    skips = [skip for result in results for skip in skips_of(result)]
    print(f"Skipped, with those inside pytest and Check: {sum(skip.tests for skip in skips)}")
    for skip in skips:
        print(f"{skip.tests:4} in {skip.program}: {skip.reason}")

    forbidden = sum(skip.tests for skip in skips if not NEEDS_A_PROCESSOR.search(skip.program))
    return f"Every test is required, but {forbidden} did not run." if options.forbid and forbidden else 0


if __name__ == "__main__":
    sys.exit(main())
