"""Builds libmoe, moed and moectl into the wheel, and puts their sources into the source distribution."""

import os
import re
import shlex
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.plugin.interface import MetadataHookInterface

HERE = Path(__file__).resolve().parent
IN_SDIST = HERE / "native"
SOURCE = IN_SDIST if IN_SDIST.exists() else HERE.parents[1]
NOT_BUILT = {"docs", "python", "scripts", "tests"}
PROGRAMS = ("bin/moed", "bin/moectl", "lib/libmoe.so.0", "lib/libmoe-cpu.so", "lib/moed-startup/sitecustomize.py")
OPTIONAL = ("lib/libggml-moed.so", "lib/libmoe-cuda.so")  # These need -Dllama_cpp, and nvcc.
ADVICE = "moed's C parts did not build. README.md lists the system packages that they need"


class Version(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        metadata["version"] = re.findall(r"\bversion: '(.+?)'", (SOURCE / "meson.build").read_text())[0]


class Native(BuildHookInterface):  # type: ignore[type-arg]
    scratch: Path | None = None

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if self.target_name == "sdist":
            build_data["force_include"] |= {str(SOURCE / file): f"native/{file}" for file in sources(Path())}
        elif version != "editable":
            self.scratch = Path(tempfile.mkdtemp(prefix="moed-wheel-"))
            try:
                prefix = build(self.scratch)
            except subprocess.CalledProcessError:
                shutil.rmtree(self.scratch)
                raise SystemExit(ADVICE) from None
            files = [*PROGRAMS, *(file for file in OPTIONAL if (prefix / file).exists())]
            build_data["force_include"] |= {str(prefix / file): f"moed/native/{file}" for file in files}
            build_data["pure_python"] = False
            build_data["tag"] = "py3-none-" + re.sub(r"\W", "_", sysconfig.get_platform())  # ctypes needs no ABI

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        if self.scratch:
            shutil.rmtree(self.scratch)


def sources(folder: Path) -> list[Path]:
    """Everything in the top folders that Meson builds, which leaves out build folders and the like."""
    found = []
    for path in sorted((SOURCE / folder).iterdir()):
        at_top = folder == Path()
        if path.is_file() and (not at_top or path.name.startswith("meson")):
            found.append(folder / path.name)
        elif path.is_dir() and path.name not in NOT_BUILT and (not at_top or (path / "meson.build").exists()):
            found += sources(folder / path.name)
    return found


def build(scratch: Path) -> Path:
    folder, prefix = scratch / "build", scratch / "prefix"
    options = [f"--prefix={prefix}", "--libdir=lib", "--buildtype=release", "--strip", "-Dtests=disabled"]
    options += ["-Dman=disabled", "-Dmpi=disabled"]
    options += shlex.split(os.environ.get("MOED_MESON_OPTIONS", ""))
    subprocess.run(["meson", "setup", folder, SOURCE, *options], check=True)
    subprocess.run(["meson", "install", "-C", folder, "--destdir", "/", "--tags", "runtime"], check=True)
    return prefix
