#!/usr/bin/env python3
"""Checks what nvcc made of the kernels, which the emulator never sees.

usage: check_machine_code.py LIST_KERNELS FATBIN ARCH...

The fatbin for 90a holds the wgmma kernels, and any other the rest.

Needs cuobjdump and nvdisasm on PATH, and reports itself skipped without them.
"""

import re
import shutil
import subprocess
import sys

from budgets import budget_faults
from sass import SIZE, Kernel

EXIT_SKIPPED = 77
GROUP_THREADS = 128

LAYOUTS = ("bf16", "f16", "e4m3", "uint8", "uint4", "e2m1", "gguf")
HOPPER = "moe_wgmma_"
GEMM = re.compile(r"moe_(gemm|wgmma)_(\w+)_(\d+)")

# What must feed the tensor cores: ldmatrix and cp.async; or bulk copies, cp.async and the proxy fence.
FEED = {"gemm": ("LDSM.16.M88.4", "LDGSTS."), "wgmma": ("UBLKCP.", "LDGSTS.", "FENCE.VIEW.ASYNC")}
POLLS = {"SYNCS.PHASECHK.TRANS64.TRYWAIT", "LDG.E.STRONG.GPU"}  # of an mbarrier, and of a counter
LOCAL_MEMORY = ("LDL", "STL")
GLOBAL_MEMORY = {"LD", "LDG", "LDGSTS", "ST", "STG", "ATOM", "ATOMG", "RED", "REDG", "UBLKCP"}


def output_of(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def by_kernel(heading, text):
    """Cuts a listing at each heading, a pattern that captures a name."""
    parts = re.split(heading, text, flags=re.MULTILINE)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def spin_faults(kernel):
    """A spin is an innermost loop that polls. Each must be able to trap, or a deadlock would hold the GPU for ever."""
    spins = {loop: opcodes for loop in kernel.innermost(bool) if (opcodes := kernel.opcodes_in(loop)) & POLLS}
    if missing := POLLS - set().union(*spins.values()):
        yield f"has no spin on {sorted(missing)} that this check can find"
    for loop, opcodes in spins.items():
        if "BPT.TRAP" not in opcodes:
            yield f"may spin for ever at {loop.start * SIZE:#x}"


def gemm_faults(kind, layout, tokens, kernel):
    suffix = "" if layout == "f16" else ".BF16"
    adapters = f"HMMA.16816.F32{suffix}"
    wgmma = "QGMMA.64x{}x32.F32.E4M3.E4M3" if layout == "fp8" else "HGMMA.64x{}x16.F32" + suffix
    multiply = adapters if kind == "gemm" else wgmma.format(tokens)
    narrower = {wgmma.format(n) for n in range(8, int(tokens), 8)} if kind == "wgmma" else set()
    found = {opcode for opcode in kernel.opcodes if "MMA." in opcode and not opcode.startswith("HFMA2")}
    if found - narrower != {multiply, adapters}:
        yield f"multiplies with {sorted(found)}, not {multiply}"
    if kind == "wgmma" and int(tokens) > 64 and not found & narrower:
        yield "has no narrower instruction for a tile that is not full"
    yield from (f"lacks {feed}" for feed in FEED[kind] if not any(opcode.startswith(feed) for opcode in kernel.opcodes))

    # Where ptxas warns that it has serialised wgmma, it makes each a group of its own, to be waited for.
    if kind == "wgmma" and all("gsb0" in step.operands for step in kernel.code if step.opcode == multiply):
        yield "waits for each wgmma before it starts the next"


def chain_faults(kernel):
    """ptxas is free to move a load that it takes for one of constant data. run_ahead() shows as its fence."""
    before = kernel.reached(0, lambda i: kernel.code[i].opcode in ("ACQBULK", "MEMBAR.ALL.GPU"))
    if "ACQBULK" not in kernel.opcodes:
        yield "does not wait for the kernel before it"
    elif early := {kernel.code[i].family for i in before} & GLOBAL_MEMORY:
        yield f"has {sorted(early)} before it waits for the kernel before it"


def instruction_faults(name, listing, arch):
    kernel = Kernel(listing)
    if "EXIT" not in kernel.opcodes:
        yield "has no machine code that this check can read"
        return
    for opcode in kernel.opcodes:
        if opcode.split(".")[0] in LOCAL_MEMORY:
            yield f"uses local memory ({opcode})"
        if re.match(r"(ATOM|RED)\w*\..*F(16|32|64)", opcode):
            yield f"adds floats in no fixed order ({opcode})"
    if int(arch.rstrip("af")) >= 90:
        yield from chain_faults(kernel)
    if name.startswith(HOPPER):
        yield from spin_faults(kernel)
    if name in ("moe_route", "moe_router") and "HMMA.16816.F32.BF16" not in kernel.opcodes:
        yield "does not use the tensor cores"
    if gemm := GEMM.fullmatch(name):
        kind, layout, tokens = gemm.groups()
        yield from gemm_faults(kind, layout, tokens, kernel)
        yield from budget_faults(name, kind, layout, kernel)


def resource_faults(usage, listing, threads):
    """A consumer would wait for ever to claim registers that its block was not launched with."""
    claims = {kind: int(count, 16) for kind, count in re.findall(r"USETMAXREG\.(\w+)[^;]*?(0x\w+)", listing)}
    groups = threads // GROUP_THREADS
    if claims and claims["DEALLOC"] + (groups - 1) * claims["TRY_ALLOC"] > groups * int(
        re.findall(r"REG:(\d+)", usage)[0]
    ):
        yield f"claims more registers than it has: {claims}, {usage.strip()}"
    for resource in ("STACK", "LOCAL"):
        if not re.search(rf"\b{resource}:0\b", usage):
            yield f"needs {resource} memory: {usage.strip()}"


def interface_faults(attributes, params_size, threads):
    sizes = [int(size, 16) for size in re.findall(r"Ordinal\s*:.*?Size\s*:\s*(0x\w+)", attributes)]
    if sizes != [params_size]:
        yield f"takes parameters of {sizes} bytes, but the host passes one of {params_size}"
    bound = re.search(r"EIATTR_MAX_THREADS.*?Value:\s*(0x\w+)", attributes, re.DOTALL)
    if not bound or int(bound[1], 16) != threads:
        yield f"is not compiled for the host's {threads} threads"


def faults(fatbin, arch, kernels):
    def dump(option):
        return output_of("cuobjdump", "-arch", f"sm_{arch}", option, fatbin)

    listings = by_kernel(r"Function : (\w+)", dump("-sass"))
    usages = by_kernel(r"Function (\w+):", dump("-res-usage"))
    sections = by_kernel(r"^(\.[\w.]+)$", dump("-elf"))
    if listings.keys() != kernels.keys():
        yield f"the host and the module disagree on {sorted(listings.keys() ^ kernels.keys())}"
        return
    for name, (params_size, threads) in kernels.items():
        for fault in (
            *instruction_faults(name, listings[name], arch),
            *resource_faults(usages[name], listings[name], threads),
            *interface_faults(sections[f".nv.info.{name}"], params_size, threads),
        ):
            yield f"{name} {fault}"


def main(list_kernels, fatbin, *archs):
    if not (shutil.which("cuobjdump") and shutil.which("nvdisasm")):
        print("cuobjdump and nvdisasm are not on PATH")
        return EXIT_SKIPPED

    rows = [line.split() for line in output_of(list_kernels).splitlines()]
    kernels = {name: (int(params_size), int(threads)) for name, params_size, threads in rows}
    hopper = archs == ("90a",)
    kernels = {name: facts for name, facts in kernels.items() if name.startswith(HOPPER) == hopper}
    found = [f"sm_{arch}: {fault}" for arch in archs for fault in faults(fatbin, arch, kernels)]
    if {gemm[2] for gemm in map(GEMM.fullmatch, kernels) if gemm} != set(LAYOUTS + ("fp8",) * hopper):
        found.append(f"there is not a GEMM for each of {LAYOUTS}")
    if not hopper and f"sm_{archs[0]}.ptx" not in output_of("cuobjdump", "-lptx", fatbin):
        found.append("there is no PTX for newer GPUs")
    print("\n".join(found) or f"{len(kernels)} kernels are sound for {', '.join(archs)}")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
