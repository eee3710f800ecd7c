"""Write the manual's option tables from the declarations. Run it with `scripts/write-options`.

A page asks for a table with `<!-- options: circuits discover, circuits evaluate -->`, followed by
`<!-- end -->`. The options that many commands share are explained once, under `options: shared`.
"""

import re
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from cyclopts import App

from steelyard.cli.main import app
from steelyard.cli.output import SavedOutput
from steelyard.core.options import ProtocolOptions, SeedOptions
from steelyard.models.options import GenerationOptions, ModelOptions
from steelyard.tasks.options import PairOptions

PAGES = sorted((Path(__file__).parents[2] / "docs").glob("*.md"))
SHARED = (ModelOptions, GenerationOptions, PairOptions, SeedOptions, ProtocolOptions, SavedOutput)
_BLOCK = re.compile(r"^<!-- options: (.+?) -->\n.*?^<!-- end -->$", re.MULTILINE | re.DOTALL)


@dataclass(frozen=True)
class Option:
    flags: tuple[str, ...]
    default: str
    help: str

    def cells(self):
        return [", ".join(f"`{flag}`" for flag in self.flags), self.default, self.help]


def options_of(command, *, with_help=True):
    """List the options of a cyclopts command, without its positional arguments."""
    arguments = command.assemble_argument_collection(
        default_parameter=app.default_parameter, parse_docstring=with_help
    )
    for argument in arguments:
        flags = tuple(name for name in argument.names if name.startswith("--"))
        if not flags or argument.children or not argument.show:
            continue
        text = " ".join((argument.parameter.help or "").split())
        if choices := argument.get_choices():
            text += f" One of {', '.join(f'`{choice}`' for choice in choices)}."
        yield Option(flags, _default(argument), text)


def _default(argument):
    if argument.required:
        return "required"
    default = argument.field_info.default
    if default is None or default is False or default == "":
        return ""
    if default is True:
        return "on"
    members = default if isinstance(default, list | tuple) else [default]
    return ", ".join(f"`{member}`" for member in members)


@cache
def _shared():
    shared = {}
    for kind in SHARED:

        def command(*, options=None): ...

        command.__annotations__["options"] = kind
        command.__kwdefaults__["options"] = kind()
        for option in options_of(App(default_command=command)):
            shared.setdefault(option.flags, option)
    return list(shared.values())


def _command(name):
    command = app
    for word in name.split():
        command = command[word]
    return command


def table(request):
    shared = _shared()
    if request == "shared":
        return _markdown(["Option", "Default", "Meaning"], [option.cells() for option in shared])
    names = [name.strip() for name in request.split(",")]
    takers = {}
    for name in names:
        for option in options_of(_command(name)):
            takers.setdefault(option, []).append(name.split()[-1])
    header, rows = ["Option", "Default", "Meaning"], []
    if len(names) > 1:
        header.insert(1, "Commands")
    for option, commands in takers.items():
        if option not in shared:
            rows.append(option.cells())
            if len(names) > 1:
                rows[-1].insert(1, "all" if len(commands) == len(names) else ", ".join(commands))
    parts = [_markdown(header, rows)] if rows else []
    if any(option in shared for option in takers):
        parts.append("`--help` also lists the [options that commands share](options.md).")
    return "\n\n".join(parts)


def _markdown(header, rows):
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in rows]
    return "\n".join(["| " + " | ".join(header) + " |", "|" + "---|" * len(header), *lines])


def refreshed(text):
    return _BLOCK.sub(
        lambda found: f"<!-- options: {found[1]} -->\n{table(found[1])}\n<!-- end -->", text
    )


if __name__ == "__main__":
    for page in map(Path, sys.argv[1:] or PAGES):
        page.write_text(refreshed(page.read_text()))
