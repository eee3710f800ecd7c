"""From `--data` and `--human` to a Source."""

import os
from collections.abc import Sequence
from dataclasses import replace

from steelyard.core.errors import SteelyardError, choose, quote
from steelyard.core.files import StrPath, as_path, is_folder
from steelyard.core.result import ProtocolName
from steelyard.core.rows import column_key
from steelyard.humanlike import downloads, starter
from steelyard.humanlike.cells import Cell, text_of
from steelyard.humanlike.experiments import EXPERIMENTS, Experiment, Stimulus
from steelyard.humanlike.replies import CODE_COLUMNS, REPLY_COLUMNS, Reader, read_rows
from steelyard.humanlike.sources import official, open_studies, own
from steelyard.humanlike.sources.source import BUILT_IN, Source
from steelyard.humanlike.trials import Trial

_ALIASES = {alias: key for key, one in EXPERIMENTS.items() for alias in (key, key[1:], one.column)}
# In the others with options, the order is a factor of the design and has cells of its own.
_POOLED_ORDERS = ("E1", "E7", "E10")


def built_in(data: StrPath | None) -> str | None:
    """The built-in source that `data` names, if any. A file of that name is `./open`."""
    return data.casefold() if isinstance(data, str) and data.casefold() in BUILT_IN else None


def experiment_names(experiments: str | Sequence[str] | None) -> list[str] | None:
    """Given by commas or as a list; the ten also by number or by leaderboard column."""
    given = [experiments] if isinstance(experiments, str) else experiments or ()
    keys = {column_key(alias): key for alias, key in _ALIASES.items()}
    names = [name.strip() for entry in given for name in entry.split(",") if name.strip()]
    return [keys.get(column_key(name), name) for name in names] or None


def load_stimuli(
    data: StrPath, experiments: Sequence[str] | None, protocol: ProtocolName
) -> Source:
    """With the source's own people, if it has any. Only these experiments' files are needed."""
    name, path = built_in(data), as_path(data)
    if name is None and not os.path.lexists(path):
        raise SteelyardError(
            f"There is no file {quote(os.fspath(data), 200)}. The data is official, open, starter, "
            "a table of stimuli, or a folder of the official files."
        )
    if name == "open":
        chosen = experiments and [
            choose("experiment", e, open_studies.STUDIES) for e in experiments
        ]
        return open_studies.load(chosen or None)
    if name is None and not is_folder(path):
        return own.load(path, experiments)
    keys = [choose("experiment", one, EXPERIMENTS) for one in experiments or EXPERIMENTS]
    if name != "starter":
        return official.load(keys, protocol, None if name else path)
    stimuli = [stimulus for key in EXPERIMENTS if key in keys for stimulus in starter.stimuli(key)]
    return Source("starter", [t for s in stimuli for t in _starter(EXPERIMENTS[s.experiment], s)])


def with_people(source: Source, human: StrPath, reader: Reader, protocol: ProtocolName) -> Source:
    """With the people of a table, or of `official`, in place of the source's own."""
    name = built_in(human)
    if name is None:
        table = read_rows(human)
        if not any(text_of(row, *CODE_COLUMNS, *REPLY_COLUMNS) for row in table.rows):
            raise SteelyardError(f"Every reply in {os.fspath(human)} is empty.")
        people = reader.read(os.fspath(human), table)
        label = source.name if source.trials else people.name
        return replace(source, name=label, people=people, credit=None)
    if name == "starter":
        raise SteelyardError("No person has answered the starter stimuli. Leave out --human.")
    if name == source.name:
        return source
    if source.name in BUILT_IN or name == "open":
        raise SteelyardError(f"The {name} participants did not see the stimuli of {source.name}.")
    label = source.name if source.trials else name
    people = official.people(protocol)
    return replace(source, name=label, people=people, credit=downloads.OFFICIAL_CREDIT)


def _starter(design: Experiment, stimulus: Stimulus) -> list[Trial]:
    cell = Cell(design.key, stimulus.id.rpartition("_")[0])
    mirrored = design.mirrored(stimulus) if design.key in _POOLED_ORDERS else None
    if mirrored is None:
        return [Trial(cell, stimulus)]
    swapped = f"{stimulus.factor} swapped".strip()
    return [Trial(cell, stimulus), Trial(cell, replace(mirrored, factor=swapped))]
