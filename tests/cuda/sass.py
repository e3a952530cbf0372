"""Reads a kernel's machine code as cuobjdump lists it, and follows its branches."""

import re
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import NamedTuple

INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?\w+\s+)?([A-Z][\w.]*)([^;]*);")
SIZE = 16  # of an instruction, in bytes


class Instruction(NamedTuple):
    opcode: str
    operands: str
    predicated: bool

    @property
    def family(self) -> str:
        return self.opcode.split(".")[0]


def closure(start: int, neighbours: Callable[[int], list[int]]) -> set[int]:
    seen, pending = {start}, [start]
    while pending:
        fresh = set(neighbours(pending.pop())) - seen
        seen |= fresh
        pending += fresh
    return seen


class Kernel:
    """Instructions are named by their numbers, and a loop by the range of those."""

    def __init__(self, listing: str):
        self.code = [Instruction(opcode, rest, bool(guard)) for _, guard, opcode, rest in INSTRUCTION.findall(listing)]
        self.opcodes = self.opcodes_in(range(len(self.code)))
        jumps = [(self.target(i), i) for i in range(len(self.code))]
        self.loops = [range(first, last + 1) for first, last in jumps if first is not None and first < last]

    def opcodes_in(self, numbers: Iterable[int]) -> set[str]:
        return {self.code[i].opcode for i in numbers}

    def target(self, i: int) -> int | None:
        if self.code[i].family != "BRA":
            return None
        return int(re.findall(r"0x\w+", self.code[i].operands)[-1], 16) // SIZE

    def successors(self, i: int) -> list[int]:
        instruction, target = self.code[i], self.target(i)
        conditional = instruction.predicated or "," in instruction.operands
        if target is not None:
            return [target, i + 1] if conditional else [target]
        ends = instruction.family in ("EXIT", "RET") and not instruction.predicated
        return [] if ends or i + 1 == len(self.code) else [i + 1]

    def reached(self, start: int, stops: Callable[[int], bool] = lambda _: False) -> set[int]:
        """Gives all that can follow `start` without passing an instruction that stops the search."""
        return closure(start, lambda i: [j for j in self.successors(i) if not stops(j)])

    def cycle_through(self, start: int) -> set[int]:
        """Gives the outermost loop around an instruction, wherever ptxas has put its parts."""
        predecessors: dict[int, list[int]] = {}
        for i in self.reached(start):
            for j in self.successors(i):
                predecessors.setdefault(j, []).append(i)
        return closure(start, lambda i: predecessors.get(i, []))

    def blocks(self) -> list[range]:
        """Cuts the code after each branch or barrier, and before each target."""
        cuts = {0, len(self.code)}
        for i, instruction in enumerate(self.code):
            if instruction.family in ("BRA", "BAR", "EXIT"):
                cuts |= {i + 1, self.target(i) or 0}
        return [range(first, end) for first, end in pairwise(sorted(cuts))]

    def innermost(self, holds: Callable[[set[str]], bool]) -> list[range]:
        """Gives the loops of whose opcodes something holds, unless it also holds for a loop inside them."""
        found = [loop for loop in self.loops if holds(self.opcodes_in(loop))]
        return [a for a in found if not any(b != a and a.start <= b.start and b.stop <= a.stop for b in found)]

    def longest_pass(self, numbers: range, avoided: Callable[[int], bool]) -> list[Instruction]:
        """Gives the longest path from the first of them to the last, which takes any inner loop once."""
        paths: dict[int, list[int]] = {numbers[-1]: [numbers[-1]]}
        for i in reversed(numbers[:-1]):
            onward = [paths[j] for j in self.successors(i) if j in paths]
            if onward and not avoided(i):
                paths[i] = [i, *max(onward, key=len)]
        return [self.code[i] for i in paths.get(numbers[0], [])]
