"""Compile the decoding loops of `manyheads.nn` into the wheel. Without a C compiler the wheel is pure Python."""

import os
import platform
import shlex
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SOURCE = "src/manyheads/nn/streaming.c"
LIBRARY = "manyheads/nn/streaming.x86_64.so"  # the second dot keeps it from being taken for a module
FLAGS = ("-O3", "-fopenmp", "-shared", "-fPIC")
# These let a sum be split over a vector's lanes. -ffast-math would also change how the whole process rounds.
REORDERING = ("-fassociative-math", "-fno-signed-zeros", "-fno-trapping-math")


class CompileLoops(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = TemporaryDirectory()
        if (sys.platform, platform.machine()) != ("linux", "x86_64"):
            return
        editable = version == "editable"
        library = Path(self.root, "src", LIBRARY) if editable else Path(self._scratch.name, "loops.so")
        compiler = shlex.split(os.environ.get("CC", "cc"))
        command = [*compiler, *FLAGS, *REORDERING, SOURCE, "-o", str(library)]
        try:
            subprocess.run(command, cwd=self.root, check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"The decoding loops were not compiled, so torch's are used: {error}")
            return
        if not editable:
            build_data["force_include"][str(library)] = LIBRARY
            build_data["pure_python"] = False
            build_data["tag"] = "py3-none-linux_x86_64"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
