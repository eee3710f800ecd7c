"""Which rows an experiment scores, chooses its site on, and trains on."""

import os
from collections import Counter
from dataclasses import replace
from functools import cached_property

from steelyard.causal.experiment import Data, Experiment
from steelyard.causal.official import MODELS_OF
from steelyard.causal.pairs import Pairs, load_pairs
from steelyard.causal.tasks.registry import load_task
from steelyard.core.defaults import BUILT_IN_DATA
from steelyard.core.files import as_path, is_folder
from steelyard.models.names import short_name
from steelyard.tasks.sources import has_split


class Inputs:
    """Each is read on first use. None needs the model's weights."""

    def __init__(self, experiment: Experiment, model: str) -> None:
        self.experiment, self.task = experiment, experiment.task_for(model)
        self.variable, self._model = str(experiment.variable), model

    @cached_property
    def test(self) -> Pairs:
        return self._load(self.experiment.data, self.experiment.split, self.experiment.limit)

    @cached_property
    def validation(self) -> Pairs | None:
        """None unless the data has a validation split that is neither scored nor trained on."""
        data, taken = self.experiment.data, (self.experiment.split, *self.task.train_splits)
        if "validation" in taken or not _has_split(data, "validation"):
            return None
        return self._load(data, "validation", self.experiment.limit)

    @cached_property
    def train(self) -> Pairs:
        experiment = self.experiment
        limit = experiment.train_limit or experiment.limit
        if experiment.train_data is None and self.test.split is None and limit == experiment.limit:
            return self.test
        data = experiment.data if experiment.train_data is None else experiment.train_data
        first, *others = self.task.train_splits
        pairs = self._load(data, first, limit)
        for split in others:
            if split != experiment.split and _has_split(data, split):
                pairs = _joined(pairs, self._load(data, split, limit))
        return pairs

    @cached_property
    def trained_on(self) -> set[str]:
        """The digests of the training pairs, less the scored ones where training can spare them."""
        keeps_all = self.trains_as_mib or self.cross_validates
        return self.train.digests if keeps_all else self.train.digests - self.test.digests

    @cached_property
    def cross_validates(self) -> bool:
        """Whether so many training pairs are scored that training cannot do without them."""
        return not self.trains_as_mib and self.train.share_among(self.test.digests) > 0.5

    @property
    def trains_on_official(self) -> bool:
        """On the whole of it."""
        experiment = self.experiment
        return self.train.data == "official" and not (experiment.train_limit or experiment.limit)

    @property
    def trains_as_mib(self) -> bool:
        """For a fixed number of epochs and on every training pair, as MIB's baselines were."""
        name, models = self.task.name, MODELS_OF.get(self.task.name, ())
        is_mibs_cell = (
            short_name(self._model, "causal") in models
            and self.variable in load_task(name).variables
            and self.trains_on_official
        )
        return is_mibs_cell or self.experiment.protocol == "upstream"

    def _load(self, data: Data, split: str, limit: int | None) -> Pairs:
        return load_pairs(self.task, data, split=split, limit=limit, sets=self.experiment.sets)


def _has_split(data: Data, split: str) -> bool:
    if not isinstance(data, str | os.PathLike):
        return False
    return data in BUILT_IN_DATA or (is_folder(as_path(data)) and has_split(as_path(data), split))


def _joined(first: Pairs, second: Pairs) -> Pairs:
    offset = 1 + max(pair.row for pair in first.pairs)
    return replace(
        first,
        pairs=[*first.pairs, *(replace(pair, row=pair.row + offset) for pair in second.pairs)],
        totals=dict(Counter(first.totals) + Counter(second.totals)),
        notes=[*first.notes, *second.notes],
    )
