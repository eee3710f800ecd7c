"""Which scripts a submission has, and what each is for. They are parsed here, and not run."""

import ast
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from steelyard.causal.sites import ALL
from steelyard.causal.submissions.cells import Flaw
from steelyard.causal.submissions.layout import Layout
from steelyard.core.board import Problem
from steelyard.core.errors import first_line

MAX_MB = 256
"""For the scripts and the files beside them."""

_FUNCTION = "get_token_positions"


@dataclass(frozen=True)
class Code:
    featurizers: Sequence[str] = ()
    positions: str | None = None
    classes: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The scripts that define a class of this name."""
    mentions: Mapping[str, Collection[str]] = field(default_factory=dict)
    """By script, the names that it uses."""
    files: Mapping[PurePosixPath, Path] = field(default_factory=dict)
    """All that a script may import or open: whatever is in no cell's folder."""

    def script_for(self, name: str, file: str) -> str:
        """The one to build the class `name` from. `file` is the archive that names the class."""
        defining = self.classes.get(name, ())
        # The Featurizer comes first even if it imports the class: it knows the arguments.
        own = [script for script in self.featurizers if script in defining]
        using = [script for script in self.featurizers if name in self.mentions[script]]
        found = own or using or defining
        chosen = _one(found or self.featurizers, "featurizer.py")
        if chosen is None:
            wanted = f"one script at the top of the submission that defines {name}"
            raise Flaw(file, wanted, ", ".join(found) or "none")
        return chosen


def find_code(layout: Layout) -> Code:
    scripts = [f for f in layout.files if f.parent == layout.home and f.suffix.lower() == ".py"]
    featurizers, positions, others = [], [], []
    classes: dict[str, list[str]] = {}
    mentions = {}
    for file in scripts:
        with layout.collecting():
            nodes = list(ast.walk(_parse(file, layout.local(file, may_be_empty=True))))
            defined = [node for node in nodes if isinstance(node, ast.ClassDef)]
            for node in defined:
                classes.setdefault(node.name, []).append(file.name)
            mentions[file.name] = {getattr(n, "id", getattr(n, "attr", "")) for n in nodes}
            bases = (ast.unparse(base) for node in defined for base in node.bases)
            if file.name == "featurizer.py" or any(base.endswith("Featurizer") for base in bases):
                featurizers.append(file.name)
            if file.name == "token_position.py" or any(map(_defines_positions, nodes)):
                positions.append(file.name)
            elif file.name not in featurizers:
                others.append(file.name)
    if others:
        layout.warnings.append(
            f"No Featurizer and no {_FUNCTION} is defined in {', '.join(others)}, which will run "
            "only where a site or another script needs it."
        )
    chosen = _one(positions, "token_position.py")
    with layout.collecting():
        if positions and chosen is None:
            raise Flaw(layout.home, f"one script that defines {_FUNCTION}", ", ".join(positions))
    placed = (entry.site for cell in layout.cells if not cell.manifest for entry in cell.entries)
    if chosen and all(site.position == ALL for site in placed):
        layout.warnings.append(
            f"No site takes its position from {chosen}: `{ALL}` is always every token, and cells "
            "in Steelyard's format use the task's own positions."
        )
    needed = featurizers or positions or classes
    return Code(featurizers, chosen, classes, mentions, _beside(layout) if needed else {})


def refuse_code(layout: Layout, code: Code) -> Code:
    """No code, and a problem for each script that was meant to run."""
    for script in dict.fromkeys(filter(None, [*code.featurizers, code.positions])):
        expected = "no Python, but built-in featurizers and positions, as this server runs no code"
        layout.problems.append(Problem(str(layout.home / script), expected, "a script"))
    return Code()


def _one(scripts: Sequence[str], usual: str) -> str | None:
    return usual if usual in scripts else scripts[0] if len(set(scripts)) == 1 else None


def _defines_positions(node: ast.AST) -> bool:
    if isinstance(node, ast.Name):
        return node.id == _FUNCTION and isinstance(node.ctx, ast.Store)
    return isinstance(node, ast.FunctionDef) and node.name == _FUNCTION


def _parse(file: PurePosixPath, local: Path) -> ast.AST:
    if not local.is_file() or local.stat().st_size > 2**20:
        raise Flaw(file, "a Python script of at most 1 MB", "something else")
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(local.read_bytes())
    except OSError as error:
        raise Flaw(file, "a Python script", f"that it cannot be read: {error.strerror}") from None
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        said = first_line(error).replace("<unknown>, ", "")
        raise Flaw(file, "a Python script", f"a syntax error: {ascii(said)[1:-1]}") from None


def _beside(layout: Layout) -> dict[PurePosixPath, Path]:
    """The smallest first, so that a stray checkpoint is what gets left out."""
    cells = [cell.folder for cell in layout.cells if cell.folder != layout.home]
    sizes = {
        file: layout.source.entries[file] or 0
        for file in layout.files
        if file.is_relative_to(layout.home)
        and "__pycache__" not in file.parts
        and not any(file.is_relative_to(folder) for folder in cells)
    }
    files, total = {}, 0
    for file in sorted(sizes, key=sizes.__getitem__):
        total += sizes[file]
        if total > MAX_MB * 2**20:
            layout.warnings.append(f"Scripts cannot read {file!s:.200}: it is past {MAX_MB} MB.")
            break
        with layout.collecting():
            if (local := layout.local(file, may_be_empty=True)).is_file():
                files[file.relative_to(layout.home)] = local
    return files
