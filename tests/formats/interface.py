"""The interface that the manual and the examples show, one promise a line.

`python -m tests.formats.interface` adds what is new, and keeps every earlier promise that holds.
"""

import ast
import inspect
import re
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

from pydantic import BaseModel

import steelyard
from steelyard.cli.main import app
from steelyard.server import Server
from steelyard.web import create_app
from tests.formats.option_tables import options_of

ROOT = Path(__file__).parents[2]
PINNED = Path(__file__).with_name("interface.txt")


def python_names():
    source = Path(steelyard.__file__).parent
    for stub in sorted(source.rglob("__init__.pyi")):
        package = ".".join(stub.parent.relative_to(source.parent).parts)
        imports = (n for n in ast.parse(stub.read_text()).body if isinstance(n, ast.ImportFrom))
        for name in (alias.asname for node in imports for alias in node.names):
            yield from _promises(f"{package}.{name}", getattr(import_module(package), name))


def _promises(name, thing):
    yield f"python {name}"
    if inspect.isfunction(thing):
        yield from _parameters(name, thing)
    elif inspect.isclass(thing) and issubclass(thing, BaseModel):
        for key, field in thing.model_fields.items():
            yield f"python {name}.{key}"
            yield f"python {name}: {key}" + "?" * (not field.is_required())
    if inspect.isclass(thing) and inspect.isfunction(thing.__init__):
        yield from _parameters(name, thing.__init__)
    for key, member in list(vars(thing).items()) if inspect.isclass(thing) else ():
        member = getattr(member, "__func__", member)
        is_method = inspect.isfunction(member) or isinstance(member, property)
        if is_method and not key.startswith("_"):
            yield from _promises(f"{name}.{key}", member)


def _parameters(name, function):
    """A caller may rely on a parameter's name, on its place, and on being able to leave it out."""
    every = inspect.signature(function).parameters.values()
    named = [p for p in every if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    for place, p in enumerate((p for p in named if p.name not in ("self", "cls")), 1):
        if p.kind is p.POSITIONAL_OR_KEYWORD:
            yield f"python {name}: {place}:{p.name}"
        yield f"python {name}: {p.name}" + "?" * (p.default is not p.empty)


def commands(name="steelyard", command=app):
    yield f"command {name}"
    if command.default_command is not None:
        for option in options_of(command, with_help=False):
            yield from (f"command {name}: {flag}" for flag in option.flags)
    for word in command:
        if not word.startswith("-"):
            yield from commands(f"{name} {word}", command[word])
        elif command is app:
            yield f"command {name}: {word}"


def routes():
    with TemporaryDirectory() as home, Server(home, steelyard.app.boards()) as server:
        yield from _routes(create_app(server).routes)


def _routes(table):
    for route in table:
        if router := getattr(route, "original_router", None):
            yield from _routes(router.routes)
        else:
            yield from (f"route {route.path}: {method}" for method in sorted(route.methods))


def current():
    return [*python_names(), *commands(), *routes()]


def shown(promises):
    """Keep the Python names whose every part is in the code of the manual or of an example."""
    pages = "\n".join(path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    code = re.findall(r"```.*?```|`[^`]+`", pages, re.DOTALL)
    code += [path.read_text() for path in ROOT.glob("examples/**/*.py")]
    words = set(re.findall(r"\w+", "\n".join(code)))
    for promise in promises:
        kind, name = promise.partition(":")[0].split()[:2]
        if kind != "python" or words.issuperset(name.split(".")):
            yield promise


def pinned():
    """A line of the file stands for its subject, and for each word after the colon."""
    for line in PINNED.read_text().splitlines():
        subject, _, words = line.partition(": ")
        yield from [f"{subject}: {word}" for word in words.split()] or [subject]


if __name__ == "__main__":
    lines, now = {}, current()
    # A name stays promised after the manual stops showing it.
    kept = {promise.removesuffix("?") for promise in [*pinned(), *shown(now)]}
    promises = [promise for promise in now if promise.removesuffix("?") in kept]
    for subject, _, word in (promise.partition(": ") for promise in dict.fromkeys(promises)):
        lines.setdefault(subject, []).extend(word.split())
    text = (f"{subject}: {' '.join(words)}".removesuffix(": ") for subject, words in lines.items())
    PINNED.write_text("\n".join(sorted(text)) + "\n")
