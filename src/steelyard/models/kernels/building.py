"""Compiles the kernels when the package is built, so it imports nothing from the package."""

import hashlib
import os
import platform
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

FOLDER = Path(__file__).parent

FLAGS = {"AVX2": ["-mavx2", "-mfma"], "AVX512": ["-mavx512f", "-mfma"]}
"""For each kind of processor, by torch's name for it."""

_COMMON_FLAGS = [
    "-O2",
    "-ftree-vectorize",
    "-fPIC",
    "-fopenmp",
    "-ffp-contract=fast",
    "-fno-math-errno",
]


def library_path(processor: str) -> Path:
    """Name a library after its sources, so that one built from older sources is never loaded."""
    # Read as text, so that a change of line endings does not lose the library.
    sources = "".join(path.read_text("utf-8") for path in _files("ch")).encode()
    return FOLDER / f"{processor.lower()}-{hashlib.sha256(sources).hexdigest()[:12]}.so"


def _files(endings: str) -> list[Path]:
    return sorted(FOLDER.glob(f"[!.]*.[{endings}]"))  # an editor's lock file is hidden


def build() -> list[Path]:
    """Compile a library for each kind of processor. Give none where that cannot be done."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return []
    try:
        libraries = [_compile(processor) for processor in FLAGS]
    except (OSError, subprocess.CalledProcessError) as error:
        sys.stderr.write(f"Steelyard's kernels were not built, so torch's will be used: {error}\n")
        return []
    for stale in set(FOLDER.glob("*.so")).difference(libraries):
        stale.unlink()
    return libraries


def _compile(processor: str) -> Path:
    compiler, library = shlex.split(os.environ.get("CC") or "gcc"), library_path(processor)
    with tempfile.TemporaryDirectory(dir=FOLDER) as work:
        sources = _files("c")
        command = [*compiler, *_COMMON_FLAGS, *FLAGS[processor], "-c", *map(str, sources)]
        subprocess.run(command, cwd=work, check=True)
        # Linked without OpenMP, the library uses the copy that torch has loaded, and its threads.
        objects = [f"{source.stem}.o" for source in sources]
        subprocess.run([*compiler, "-shared", *objects, "-o", library.name], cwd=work, check=True)
        return Path(work, library.name).replace(library)
