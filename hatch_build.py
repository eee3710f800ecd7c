"""Compiles the kernels into the wheel, or beside their sources for an editable install."""

import runpy
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class KernelsHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        building = runpy.run_path(f"{self.root}/src/steelyard/models/kernels/building.py")
        if libraries := building["build"]():
            build_data["artifacts"] += [str(Path(so).relative_to(self.root)) for so in libraries]
            # The libraries do not use Python's interface, so they suit every version of it.
            platform = sysconfig.get_platform().replace("-", "_")
            build_data.update(pure_python=False, tag=f"py3-none-{platform}")
