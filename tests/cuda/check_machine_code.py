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

EXIT_SKIPPED = 77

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


def loops_in(code):
    """Gives the first and the last address of each. `code` has the address, opcode and operands of each instruction."""
    jumps = [(int(re.findall(r"0x\w+", rest)[-1], 16), at) for at, opcode, rest in code if opcode.startswith("BRA")]
    return [(first, last) for first, last in jumps if first < last]


def opcodes_in(code, loop):
    return {opcode for at, opcode, _ in code if loop[0] <= at <= loop[1]}


def spin_faults(code):
    """A spin is an innermost loop that polls. Each must be able to trap, or a deadlock would hold the GPU for ever."""
    loops = loops_in(code)
    innermost = [a for a in loops if not any(b != a and a[0] <= b[0] and b[1] <= a[1] for b in loops)]
    spins = {loop: opcodes for loop in innermost if (opcodes := opcodes_in(code, loop)) & POLLS}
    if missing := POLLS - set().union(*spins.values()):
        yield f"has no spin on {sorted(missing)} that this check can find"
    yield from (f"may spin for ever at {loop[0]:#x}" for loop, opcodes in spins.items() if "BPT.TRAP" not in opcodes)


def gemm_faults(kind, layout, tokens, code):
    suffix = "" if layout == "f16" else ".BF16"
    adapters = f"HMMA.16816.F32{suffix}"
    wgmma = f"QGMMA.64x{tokens}x32.F32.E4M3.E4M3" if layout == "fp8" else f"HGMMA.64x{tokens}x16.F32{suffix}"
    multiply = adapters if kind == "gemm" else wgmma
    found = {opcode for _, opcode, _ in code if "MMA." in opcode and not opcode.startswith("HFMA2")}
    if found != {multiply, adapters}:
        yield f"multiplies with {sorted(found)}, not {multiply}"
    yield from (f"lacks {feed}" for feed in FEED[kind] if not any(opcode.startswith(feed) for _, opcode, _ in code))

    # The hot loop is one that waits for its stage, and so is not the adapters'.
    wait = "DEPBAR.LE" if kind == "gemm" else "SYNCS.PHASECHK.TRANS64.TRYWAIT"
    loops = [opcodes_in(code, loop) for loop in loops_in(code)]
    if not any({wait, multiply} <= loop and "EXIT" not in loop for loop in loops):
        yield f"has no loop with both {wait} and {multiply}"

    # Where ptxas warns that it has serialised wgmma, it makes each a group of its own, to be waited for.
    if kind == "wgmma" and all("gsb0" in rest for _, opcode, rest in code if opcode == multiply):
        yield "waits for each wgmma before it starts the next"


def chain_faults(code):
    """ptxas is free to move a load that it takes for one of constant data."""
    opcodes = [opcode.split(".")[0] for _, opcode, _ in code]
    if "ACQBULK" not in opcodes:
        yield "does not wait for the kernel before it"
    elif early := set(opcodes[: opcodes.index("ACQBULK")]) & GLOBAL_MEMORY:
        yield f"has {sorted(early)} before it waits for the kernel before it"


def instruction_faults(name, listing, arch):
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?\w+\s+)?([A-Z][\w.]*)([^;]*);", listing)
    code = [(int(address, 16), opcode, operands) for address, opcode, operands in lines]
    opcodes = {opcode for _, opcode, _ in code}
    if "EXIT" not in opcodes:
        yield "has no machine code that this check can read"
    for opcode in opcodes:
        if opcode.split(".")[0] in LOCAL_MEMORY:
            yield f"uses local memory ({opcode})"
        if re.match(r"(ATOM|RED)\w*\..*F(16|32|64)", opcode):
            yield f"adds floats in no fixed order ({opcode})"
    if int(arch.rstrip("af")) >= 90:
        yield from chain_faults(code)
    if name.startswith(HOPPER):
        yield from spin_faults(code)
    if gemm := GEMM.fullmatch(name):
        yield from gemm_faults(*gemm.groups(), code)


def resource_faults(usage):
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
            *resource_faults(usages[name]),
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
