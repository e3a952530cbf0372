"""The ctypes declarations against moe.h."""

import ctypes
import os
import re
import shlex
import subprocess

import moed
from moed import _lib
from support import ROOT


def test_layouts_and_constants_are_the_compilers():
    facts = [f"MOE_PRIORITY_{priority.name} == {priority.value}" for priority in moed.Priority]
    facts += [f"MOE_REASON_{reason.name} == {reason.value}" for reason in moed.Reason]
    facts += [f"MOE_FEATURE_{feature.name} == {feature.value}" for feature in moed.Feature]
    for name, value in vars(_lib).items():
        if isinstance(value, int) and name != "SLICE_MS":
            facts.append(f"MOE_{name} == {value}")
        elif isinstance(value, type) and issubclass(value, ctypes.Structure):
            struct = "struct moe" + re.sub("[A-Z]", r"_\g<0>", name).lower()
            facts.append(f"sizeof({struct}) >= {ctypes.sizeof(value)}")  # they grow at the end
            for field, kind in value._fields_:
                member = f"(({struct} *)0)->{field}"
                facts.append(f"offsetof({struct}, {field}) == {getattr(value, field).offset}")
                facts.append(f"sizeof({member}) == {ctypes.sizeof(kind)}")
                is_real = kind in (ctypes.c_float, ctypes.c_double)
                facts.append(f"_Generic({member}, float: 1, double: 1, default: 0) == {int(is_real)}")
    assert len(facts) > 150

    source = "#include <moe.h>\n" + "".join(f'_Static_assert({fact}, "{fact}");\n' for fact in facts)
    command = [*shlex.split(os.environ.get("CC", "cc")), "-fsyntax-only", "-I", ROOT / "client/include", "-xc", "-"]
    subprocess.run(command, input=source, text=True, check=True)


def test_functions_take_as_many_arguments_as_the_header_says():
    header = re.sub(r"/\*.*?\*/", "", (ROOT / "client/include/moe.h").read_text(), flags=re.DOTALL)
    declared = {
        name: parameters.count(",") + (parameters != "void")
        for name, parameters in re.findall(r"moe_(\w+)\((.*?)\);", header, re.S)
    }
    bound = {name: len(value.argtypes) for name, value in vars(_lib).items() if isinstance(value, ctypes._CFuncPtr)}
    del bound["free"]
    assert len(bound) > 20
    assert bound == {name: declared[name] for name in bound}
