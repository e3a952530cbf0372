"""Lists what a build offers its users, as one fact on each line. A later build may add lines, and must lose none."""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import http.client
import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

CASE = Path(__file__).resolve().parents[1] / "conformance/cases/lora_per_expert"
FROZEN_STRUCTS = ("moe_error", "moe_tensor", "moe_adapter_range")  # others may grow at the end


def run(*words: object, **options: Any) -> str:
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, timeout=120, **options)
    assert done.returncode == 0, done.stderr
    return str(done.stdout)


@dataclasses.dataclass(frozen=True)
class Build:
    moed: Path
    moectl: Path
    library: Path
    source: Path

    @contextlib.contextmanager
    def serving(self, *flags: object) -> Iterator[Path]:
        """Serves the model "m" with the adapter "a", and gives the socket."""
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "sock")
            words = [self.moed, "--device", "cpu", "--socket", path, "--max-batch-tokens", 4, *flags]
            words += ["--model", f"m={CASE / 'model'}", "--adapter", f"a={CASE / 'adapter'}"]
            with subprocess.Popen(list(map(str, words)), cwd=CASE.parent) as daemon:
                try:
                    run(self.moectl, "--socket", path, "wait")
                    yield path
                finally:
                    daemon.terminate()

    def check_config(self, path: Path) -> str:
        """Checks a file that finds "model", "adapter" and placement.json beside it."""
        with tempfile.TemporaryDirectory() as folder:
            for target in (CASE / "model", CASE / "adapter", path.with_name("placement.json")):
                Path(folder, target.name).symlink_to(target)
            return run(self.moed, "--check-config", "--config", shutil.copy(path, folder))


def symbols(build: Build) -> Iterator[str]:
    yield from re.findall(r"soname: \[.*\]", run("readelf", "-d", build.library, env=os.environ | {"LC_ALL": "C"}))
    yield from re.findall(r"\bmoe_\S+", run("nm", "-D", "--defined-only", build.library))


def _header(build: Build) -> str:
    return re.sub(r"/\*.*?\*/", "", (build.source / "client/include/moe.h").read_text(), flags=re.DOTALL)


def prototypes(build: Build) -> Iterator[str]:
    for declaration in re.findall(r"^\w[\w *]*\bmoe_\w+\(.*?\);", _header(build), re.DOTALL | re.MULTILINE):
        yield re.sub(r"(?<=[ *])\w+(?=[,)])", "", " ".join(declaration.split())).replace(" ,", ",").replace(" )", ")")


def layouts(build: Build) -> Iterator[str]:
    """Asks the compiler for the place of each field and the value of each constant."""
    header = _header(build)
    numbers = [f"sizeof(struct {name})" for name in FROZEN_STRUCTS]
    numbers += re.findall(r"^(?:\t|#define )(MOE_(?!VERSION)\w+) [=(\d]", header, re.MULTILINE)
    for name, body in re.findall(r"struct (\w+) \{(.*?)\};", header, re.DOTALL):
        for declaration in body.split(";")[:-1]:
            yield f"struct {name}: {' '.join(declaration.split())}"
            numbers += [f"offsetof(struct {name}, {f})" for f in re.findall(r"(\w+)(?:\[\d+\])?(?:,|$)", declaration)]
    yield from re.findall(r'^#define MOE_DEFAULT_\w+ ".*"', header, re.MULTILINE)

    prints = "".join(f'printf("{number} = %ld\\n", (long)({number}));\n' for number in numbers)
    with tempfile.TemporaryDirectory() as folder:
        compiler = [*shlex.split(os.environ.get("CC", "cc")), "-I", build.source / "client/include"]
        source = f"#include <moe.h>\n#include <stdio.h>\nint main(void) {{\n{prints}}}\n"
        run(*compiler, "-xc", "-", "-o", f"{folder}/layouts", input=source)
        yield from run(f"{folder}/layouts").splitlines()


def schema(build: Build) -> Iterator[str]:
    scopes: list[str] = []
    for line in re.sub(r"//.*", "", (build.source / "proto/moe.proto").read_text()).splitlines():
        words = line.rstrip("; ").split()
        if words[-1:] == ["{"]:
            scopes.append(f"oneof {words[1]}" if words[0] == "oneof" else f"{words[1]}:")
        elif words == ["}"]:
            scopes.pop()
        elif scopes and words:
            yield " ".join(scopes + words)


def flags(build: Build) -> Iterator[str]:
    def of(*words: object) -> list[str]:
        found = re.findall(r"^ +(--[\w-]+)( [A-Z\[a-z])?", run(*words, "--help"), re.MULTILINE)
        return [f"{flag} VALUE" if value else flag for flag, value in found]

    yield from (f"moed {flag}" for flag in of(build.moed))
    common = of(build.moectl)
    yield from (f"moectl {flag}" for flag in common)
    for command in re.findall(r"^  ([a-z]+)", run(build.moectl, "--help"), re.MULTILINE):
        yield f"moectl {command}"
        yield from (f"moectl {command} {flag}" for flag in of(build.moectl, command) if flag not in common)


def _paths(path: str, value: Any) -> Iterator[str]:
    """A null stands for a number that JSON cannot hold."""
    if isinstance(value, dict):
        for key, member in value.items():
            yield from _paths(f"{path}.{key}", member)
    elif isinstance(value, list):
        yield f"{path} list"
        for member in value:
            yield from _paths(f"{path}[]", member) if isinstance(member, dict) else ()
    else:
        yield f"{path} {'text' if isinstance(value, str) else 'boolean' if isinstance(value, bool) else 'number'}"


def json_keys(build: Build) -> Iterator[str]:
    with build.serving() as path:
        commands: list[list[object]] = [
            ["bench", "--seconds", 0.05],
            ["stats"],
            ["models"],
            ["clients"],
            ["inspect", "--plan", "--adapter", CASE / "adapter", CASE / "model"],
            ["load", "--adapter", f"b={CASE / 'adapter'}"],
            ["unload", "--adapter", "b"],
            ["reload"],
        ]
        for words in commands:
            yield from _paths(f"{words[0]}: ", json.loads(run(build.moectl, "--socket", path, *words, "--json")))


def metrics(build: Build) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with build.serving("--metrics", f"127.0.0.1:{port}") as path:
        run(build.moectl, "--socket", path, "bench", "--seconds", 0.05)
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
            connection.request("GET", "/metrics")
            page = connection.getresponse().read().decode()
    yield from re.findall(r"^# TYPE (.*)", page, re.MULTILINE)
    for name, labels in re.findall(r"^(\w+)\{(.*)\}", page, re.MULTILINE):
        yield from (f"{name} by {label}" for label in re.findall(r'(\w+)="', labels))


def _definition(name: str, node: ast.stmt) -> Iterator[str]:
    yield name
    if isinstance(node, ast.FunctionDef):
        positional = [argument.arg for argument in node.args.args if argument.arg != "self"]
        yield from (f"{name}: argument {i + 1} is {argument}" for i, argument in enumerate(positional))
        yield from (f"{name}: keyword {argument.arg}" for argument in node.args.kwonlyargs)
    if not isinstance(node, ast.ClassDef):
        return
    yield from (f"{name} is a {ast.unparse(base)}" for base in node.bases)
    for member in node.body:
        if isinstance(member, ast.FunctionDef) and not member.name.startswith("_"):
            yield from _definition(f"{name}.{member.name}", member)
        elif isinstance(member, ast.AnnAssign | ast.Assign):
            yield from (f"{name}.{field}" for field in re.findall(r"^[a-zA-Z]\w*", ast.unparse(member)))
    yield from (f"{name}.{field}" for field in re.findall(r"self\.([a-z]\w*)(?:: [^=\n]+)? = ", ast.unparse(node)))


def python_names(build: Build) -> Iterator[str]:
    """Reads the source, since to import all of the package would take torch and transformers."""
    package = build.source / "client/python/src"
    for path in package.rglob("*.py"):
        module = ".".join(path.relative_to(package).with_suffix("").parts).removesuffix(".__init__")
        body = ast.parse(path.read_text()).body
        lists = [n.value for n in body if isinstance(n, ast.Assign) and ast.unparse(n.targets[0]) == "__all__"]
        public = {name for names in lists for name in ast.literal_eval(names)}
        imports = [n.module for n in body if isinstance(n, ast.ImportFrom) and n.level == 1 and n.module and public]
        for node in body + [n for name in imports for n in ast.parse(path.with_stem(name).read_text()).body]:
            if isinstance(node, ast.ClassDef | ast.FunctionDef) and node.name in public:
                yield from _definition(f"{module}.{node.name}", node)


SURFACES: dict[str, Callable[[Build], Iterator[str]]] = {
    surface.__name__: surface
    for surface in (symbols, prototypes, layouts, schema, flags, json_keys, metrics, python_names)
}
