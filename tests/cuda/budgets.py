"""Holds the GEMMs' hot loops, epilogues and stores to their budgets.

budgets.txt has a line for each kernel, with the instructions that each of its main loops may take, in ascending order.
"""

from collections.abc import Iterator
from pathlib import Path

from sass import SIZE, Kernel

MXFP4_TILE = 110  # with wgmma, for 64 by 64 weights, which take four of those
SWIGLU_PIECE = 160  # for up to eight values a thread, from the sums to global memory
SWIGLU_VALUES = 8

STAGE_WAIT = {"gemm": "DEPBAR.LE", "wgmma": "SYNCS.PHASECHK.TRANS64.TRYWAIT"}
MULTIPLIES = {"gemm": ("HMMA",), "wgmma": ("HGMMA", "QGMMA")}

ROWS = [line.split() for line in Path(__file__).with_name("budgets.txt").read_text().splitlines()]
LOOP_BUDGETS = {name: [int(budget) for budget in budgets] for name, *budgets in ROWS}


def main_loops(kind: str, kernel: Kernel) -> list[list[str]]:
    """Gives the opcodes of each loop that waits for its stage and multiplies, shortest first.

    For wgmma that is the longest pass in which no wait has to spin, and for mma.sync the whole loop.
    """

    def is_main(opcodes: set[str]) -> bool:
        return STAGE_WAIT[kind] in opcodes and any(opcode.startswith(MULTIPLIES[kind]) for opcode in opcodes)

    def spins(i: int) -> bool:
        return "GLOBALTIMER" in kernel.code[i].operands

    if kind == "wgmma":
        loops = [[step.opcode for step in kernel.longest_pass(loop, spins)] for loop in kernel.innermost(is_main)]
    else:
        waits = [i for i, instruction in enumerate(kernel.code) if instruction.opcode == STAGE_WAIT[kind]]
        cycles = {frozenset(kernel.cycle_through(i)) for i in waits}
        loops = [[kernel.code[i].opcode for i in cycle] for cycle in cycles if is_main(kernel.opcodes_in(cycle))]
    return sorted(loops, key=len)


def loop_faults(name: str, kind: str, kernel: Kernel) -> Iterator[str]:
    loops = main_loops(kind, kernel)
    counts, budgets = [len(loop) for loop in loops], LOOP_BUDGETS.get(name, [])
    if len(counts) != len(budgets) or any(count > budget for count, budget in zip(counts, budgets, strict=True)):
        yield f"has main loops of {counts} instructions, where its budgets are {budgets}"
    if name.startswith("moe_wgmma_e2m1") and loops:
        tile = min(4 * len(loop) / sum(opcode.startswith("HGMMA") for opcode in loop) for loop in loops)
        if tile > MXFP4_TILE:
            yield f"takes {tile} instructions for a tile of MXFP4, not {MXFP4_TILE}"


def swiglu_pieces(kernel: Kernel) -> Iterator[tuple[int, range]]:
    """For each run that activates sums in registers, gives how many, and its code up to the barrier after it stores."""
    barriers = [i for i, instruction in enumerate(kernel.code) if instruction.family == "BAR"]
    for block in kernel.blocks():
        opcodes = [kernel.code[i].opcode for i in block]
        if "MUFU.EX2" in opcodes and kernel.code[block[-1]].family == "BAR" and "LDS.128" not in opcodes:
            yield opcodes.count("MUFU.EX2"), range(block.start, barriers[barriers.index(block[-1]) + 1] + 1)


def epilogue_faults(kernel: Kernel) -> Iterator[str]:
    pieces = list(swiglu_pieces(kernel))
    if not pieces:
        yield "does not apply SwiGLU in registers"
    for values, code in pieces:
        if len(code) > SWIGLU_PIECE * max(1, values / SWIGLU_VALUES):
            yield f"takes {len(code)} instructions for {values} values of SwiGLU at {code.start * SIZE:#x}"


def store_faults(layout: str, kernel: Kernel) -> Iterator[str]:
    """The one word that an FP8 kernel stores is the scale of 128 values that it has rounded."""
    stores = [instruction.opcode for instruction in kernel.code if instruction.family in ("ST", "STG")]
    narrow = [opcode for opcode in stores if not {"64", "128"} & set(opcode.split("."))]
    if len(narrow) > (layout == "fp8") or len(narrow) == len(stores):
        yield f"stores less than 64 bits at a time, with {narrow}"


def budget_faults(name: str, kind: str, layout: str, kernel: Kernel) -> Iterator[str]:
    yield from loop_faults(name, kind, kernel)
    yield from epilogue_faults(kernel)
    yield from store_faults(layout, kernel)
