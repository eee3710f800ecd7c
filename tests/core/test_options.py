"""One declaration gives the flag, the keyword, the help, the provenance and the resume key."""

import inspect
import pickle
import shlex
from pathlib import Path
from typing import Annotated, Literal

import pytest
from cyclopts import App
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import PositiveFloat, PositiveInt

from steelyard import SteelyardError
from steelyard.cli.main import app
from steelyard.core import Provenance
from steelyard.core.options import (
    DECLARED,
    SPEED_ONLY,
    UNRECORDED,
    ProtocolOptions,
    SeedOptions,
    accepts,
    flag,
)
from steelyard.models.options import GenerationOptions, ModelOptions


class Walk(ProtocolOptions, SeedOptions, ModelOptions):
    gait: Literal["slow-march", "trot"] = "trot"
    """How to move."""
    stops: Annotated[tuple[str, ...], flag("--stop", "--stops")] = ()
    """Where to rest."""
    shoes: bool = True
    """Wear shoes."""
    batch_size: Annotated[PositiveInt | None, SPEED_ONLY] = None
    """Steps at a time."""
    folder: Annotated[Path | None, UNRECORDED] = None
    """Where to keep the diary."""


class Stroll(Walk):
    batch_size: PositiveInt | None = 2


@accepts(Walk)
def walk(model=DECLARED, companion=None, *, options, progress=True):
    """Go for a walk."""
    return model, companion, options, progress


def parsed(words):
    def command(*, options: Walk = Walk()): ...  # noqa: B008

    parser = App(default_command=command, default_parameter=app.default_parameter)
    return parser.parse_args(words, exit_on_error=False)[1].arguments.get("options", Walk())


def test_flags_and_keywords_give_the_same_options():
    words = [
        "--gait",
        "Slow_March",
        "--stop",
        "a",
        "--stops",
        "b",
        "--no-shoes",
        "--seed",
        "1",
        "--seed",
        "2",
    ]
    _, _, options, _ = walk(gait="slow-march", stops=["a", "b"], shoes=False, seed=2)
    assert parsed(words) == options


def test_a_positional_argument_is_its_option():
    assert walk("mine", "dog", progress=False) == ("mine", "dog", Walk(model="mine"), False)
    assert walk()[0] == "openai-community/gpt2"
    assert walk(options=Walk(model="mine", seed=1), seed=2)[2] == Walk(model="mine", seed=2)
    assert pickle.loads(pickle.dumps(walk)) is walk


def test_help_lists_every_option():
    assert inspect.signature(walk).parameters["gait"].default == "trot"
    assert walk.__doc__.startswith("Go for a walk.")
    assert "gait: How to move." in walk.__doc__


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"giat": "trot"}, "Unknown option 'giat'. Did you mean 'gait'?"),
        (
            {"gait": "trod"},
            "Unknown gait 'trod'. Did you mean 'trot'? Choose from: slow-march, trot.",
        ),
        ({"batch_size": 0}, "The batch size must be at least 1, not 0."),
        ({"seed": "one"}, "The seed should be a valid integer, not 'one'."),
    ],
)
def test_a_mistake_is_one_plain_sentence(keywords, message):
    with pytest.raises(SteelyardError) as caught:
        walk(**keywords)
    assert str(caught.value) == message


def test_the_key_holds_only_what_changes_the_outcome():
    assert Walk(batch_size=3, folder="here", model="other").key() == Walk().key()
    changes = [{}, {"gait": "slow-march"}, {"seed": 1}, {"dtype": "float64"}, {"stops": ["a"]}]
    assert len({Walk(**change).key() for change in changes}) == len(changes)


def test_a_new_default_keeps_the_help_and_the_marks():
    assert Stroll.model_fields["batch_size"].description == "Steps at a time."
    assert Stroll(batch_size=9).key() == Stroll().key()


def test_provenance_records_what_the_run_found():
    options = Walk(model="m", stops=["a"], shoes=False, folder="here")
    made = Provenance.of(["walk"], options, device="cpu", model_commit="abc", settings={"n": 2})
    assert (made.model, made.device, made.model_commit, made.seed) == ("m", "cpu", "abc", 0)
    assert made.settings == {
        "gait": "trot",
        "stops": ["a"],
        "shoes": False,
        "batch_size": None,
        "n": 2,
    }
    repeated = parsed(shlex.split(made.command)[2:])
    assert repeated == options.replace(device="cpu", revision="abc", folder=None)


def test_what_exists_only_in_memory_has_no_command():
    assert Walk(model=object()).command(["walk"]) is None
    assert Provenance.of(None, Walk()).command is None


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.text("-=a '\"\\é", max_size=6), st.lists(st.text("-=a ,1", max_size=4), max_size=2))
def test_a_recorded_command_parses_to_the_same_options(model, stops):
    options = Walk(model=model, stops=stops)
    assert parsed(shlex.split(options.command([]))[1:]) == options


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"endpoint": "http://127.0.0.1/v1", "dtype": "float64"}, "--dtype is for a local model"),
        ({"endpoint": "http://127.0.0.1/v1", "chat_template": False}, "--no-chat-template is for"),
        ({"timeout": 5}, "--timeout needs an --endpoint"),
        ({"model": "http://127.0.0.1/v1"}, "Give the address as --endpoint"),
    ],
)
def test_local_and_endpoint_options_do_not_mix(keywords, message):
    with pytest.raises(SteelyardError, match=message):
        GenerationOptions(**keywords)


def test_an_empty_path_is_no_path():
    assert Walk(folder="").folder is None
    assert Walk(folder=".").folder == Path()


def test_errors_name_a_missing_flag_and_a_plain_bound():
    class Climb(Walk):
        top_speed: PositiveFloat
        """How fast to go."""

    with pytest.raises(SteelyardError, match=r"\(--top-speed\) is required"):
        Climb()
    with pytest.raises(SteelyardError, match="top speed must be above 0, not -1"):
        Climb(top_speed=-1)
