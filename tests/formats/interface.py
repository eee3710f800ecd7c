"""The public interface, one promise a line. `python -m tests.formats.interface` pins it anew."""

import ast
import inspect
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

from pydantic import BaseModel
from typer.main import get_command

import steelyard
from steelyard.cli.main import app
from steelyard.server import Server
from steelyard.web import create_app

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
        yield from (f"python {name}.{field}" for field in thing.model_fields)
    elif inspect.isclass(thing) and inspect.isfunction(thing.__init__):
        yield from _parameters(name, thing.__init__)
    for key, member in vars(thing).items() if inspect.isclass(thing) else ():
        member = getattr(member, "__func__", member)
        is_method = inspect.isfunction(member) or isinstance(member, property)
        if is_method and not key.startswith("_"):
            yield from _promises(f"{name}.{key}", member)


def _parameters(name, function):
    """A caller may rely on a parameter's name, on its place, and on being able to leave it out."""
    every = inspect.signature(function).parameters.values()
    named = [p for p in every if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    for place, own in enumerate((p for p in named if p.name not in ("self", "cls")), 1):
        if own.kind is own.POSITIONAL_OR_KEYWORD:
            yield f"python {name}: {place}:{own.name}"
        yield f"python {name}: {own.name}" + "?" * (own.default is not own.empty)


def commands(name="steelyard", command=None):
    command = command or get_command(app)
    yield f"command {name}"
    for own in command.params:
        flags = [*own.opts, *own.secondary_opts]
        yield from (f"command {name}: {flag}" for flag in flags if flag.startswith("-"))
    for word, member in getattr(command, "commands", {}).items():
        yield from commands(f"{name} {word}", member)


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


def pinned():
    """A line of the file stands for its subject, and for each word after the colon."""
    for line in PINNED.read_text().splitlines():
        subject, _, words = line.partition(": ")
        yield from [f"{subject}: {word}" for word in words.split()] or [subject]


if __name__ == "__main__":
    lines = {}
    for subject, _, word in (promise.partition(": ") for promise in current()):
        lines.setdefault(subject, []).extend(word.split())
    text = (f"{subject}: {' '.join(words)}".removesuffix(": ") for subject, words in lines.items())
    PINNED.write_text("\n".join(sorted(text)) + "\n")
