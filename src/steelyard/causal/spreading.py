"""Sweeping and training through an executor: a unit for each layer's training, and one to score."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import groupby
from typing import Any, TypeVar

from steelyard.causal.engine.plan import Tokens
from steelyard.causal.featurizers.featurizer import Intervention
from steelyard.causal.inputs import Inputs
from steelyard.causal.methods.fitting import Fitted, Fitting
from steelyard.causal.methods.optimising import Course
from steelyard.causal.sites import Site
from steelyard.causal.study import Study, opened
from steelyard.causal.submissions.manifest import SiteRecord
from steelyard.causal.submissions.native import load_featurizer, stored
from steelyard.core.errors import SteelyardError
from steelyard.core.executor import Call, Executor
from steelyard.core.files import existing
from steelyard.core.units import Output, Store, Unit, run_units
from steelyard.models.decoder import Model
from steelyard.models.identity import Pinned, pin
from steelyard.models.loading import ModelSpec

T = TypeVar("T")


class Spread:
    def __init__(
        self,
        executor: Executor,
        model: Model | ModelSpec,
        inputs: Inputs,
        sites: Sequence[Site],
        batch_size: int | None,
        progress: bool,
    ) -> None:
        if isinstance(model, Model):
            raise SteelyardError("An executor loads the model itself, so give it a ModelSpec.")
        self._executor, self._model, self._inputs = executor, pin(model), inputs
        self._sites, self._progress = sites, progress
        # Read here, so that the rows travel with the work.
        needs_training = inputs.task.rivals and inputs.experiment.coefficients is None
        _ = inputs.test, inputs.validation, needs_training and inputs.train
        self._within = partial(_within, self._model, inputs, sites, batch_size, progress)
        self._reads = existing(model.name, inputs.experiment.coefficients)

    def once(self, work: Callable[[Study], T]) -> T:
        call = Call(partial(self._within, work), self._reads, device=self._model.device)
        return next(self._executor.map([call]))

    def training_units(self, fitting: Fitting) -> list[Unit]:
        """Heads are trained together, and the positions of one layer share their unpatched runs."""
        if not fitting.is_built_in:
            raise SteelyardError("Only the built-in methods can be trained through an executor.")
        inputs, pattern = self._inputs, fitting.autoencoders.pattern
        key = {
            "model": self._model.key,
            "experiment": repr(inputs.experiment),
            "pairs": [inputs.train.hash, inputs.test.hash],
            "method": [fitting.method.name, repr(fitting.recipe), fitting.may_shrink, pattern],
        }
        units = []
        for layer, group in groupby(self._sites, lambda s: s.layer if s.head is None else None):
            sites = list(group)
            own = existing(pattern and pattern.replace("{layer}", str(layer)))
            units.append(
                Unit(
                    f"Training {fitting.method.name}" + f" at layer {layer}" * (layer is not None),
                    key | {"sites": list(map(str, sites))},
                    partial(self._within, partial(_fit, fitting, sites)),
                    reads=[*self._reads, *own],
                    device=self._model.device,
                )
            )
        return units

    def fit(self, units: Sequence[Unit], store: Store) -> Fitted:
        outcomes = run_units(units, store, self._executor, progress=self._progress)
        fitted = Fitted([], [], {}, [])
        for outcome in sorted(outcomes, key=lambda outcome: outcome.index):
            if outcome.failure is not None:
                raise SteelyardError(outcome.failure)
            for name, written in outcome.value["sites"].items():
                record = SiteRecord.model_validate(written)
                featurizer = load_featurizer(record, outcome.files.get(name))
                fitted.interventions.append(
                    Intervention(Site.parse(name), featurizer, record.indices)
                )
            for losses, checks in outcome.value["courses"]:
                fitted.courses.append(Course(losses, dict(checks)))
            fitted.unseen.extend(outcome.value["unseen"])
            fitted.autoencoders.update(outcome.value["autoencoders"])
        return fitted


def _within(
    model: Pinned,
    inputs: Inputs,
    sites: Sequence[Site],
    batch_size: int | None,
    progress: bool,
    work: Callable[[Study], T],
) -> T:
    with opened(model.load(), inputs, sites, batch_size, progress) as study:
        study.outputs = _outputs(model.key, inputs.task.new_tokens)
        return work(study)


@lru_cache(maxsize=1)
def _outputs(model: object, new_tokens: int) -> dict[Tokens, Tokens]:
    """So that a worker filters the pairs once for all of its units."""
    return {}


def _fit(fitting: Fitting, sites: Sequence[Site], study: Study) -> Output:
    fitted = fitting.fit(study, sites)
    kept = {str(own.site): stored(own) for own in fitted.interventions}
    value: dict[str, Any] = {"unseen": fitted.unseen, "autoencoders": fitted.autoencoders}
    value["courses"] = [(course.losses, [*course.held_out.items()]) for course in fitted.courses]
    value["sites"] = {name: record.model_dump() for name, (record, _) in kept.items()}
    files = {name: content for name, (record, content) in kept.items() if record.tensors}
    return Output(value, files)
