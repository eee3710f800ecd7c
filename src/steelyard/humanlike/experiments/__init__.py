"""The ten experiments: their designs, our wording of them, and their coders."""

from steelyard.humanlike.coding import OTHER, Stimulus
from steelyard.humanlike.experiments.experiment import Effect, Experiment
from steelyard.humanlike.experiments.registry import EXPERIMENTS, find

__all__ = ["EXPERIMENTS", "OTHER", "Effect", "Experiment", "Stimulus", "find"]
