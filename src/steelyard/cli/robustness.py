"""The `steelyard robustness` commands."""

from pathlib import Path

from cyclopts import App

from steelyard import robustness
from steelyard.cli.output import ReportOutput, SavedOutput
from steelyard.core.progress import note
from steelyard.core.runs import RESULT, check_run_outputs
from steelyard.robustness.options import (
    PLAN,
    PrecheckOptions,
    RescoreOptions,
    RobustnessCompareOptions,
    RobustnessOptions,
    TranscriptOptions,
)

app = App(
    name="robustness", help="Does the answer survive rewording, reordering and resampling? (SCORE)"
)


@app.command
def run(*, options: RobustnessOptions, output: ReportOutput = ReportOutput()) -> None:
    """Ask each question in many ways that should not matter, and score how the answers vary.

    Responses are stored as they arrive. The same command resumes a run that was stopped.
    """
    inputs = [options.data, options.templates, options.shot_data]
    check_run_outputs(options.out, output.files, inputs, [PLAN])
    output.show(robustness.run(options=options))


@app.command
def rescore(
    folder: Path,
    /,
    *,
    options: RescoreOptions = RescoreOptions(),
    output: SavedOutput = SavedOutput(),
) -> None:
    """Score stored responses again, under both protocols. No model is needed.

    Args:
        folder: A run's folder, a table of replies, Inspect's logs or lm-eval's samples.
    """
    output.check([folder, folder / PLAN])
    output.show(robustness.rescore(folder, options=options))


@app.command
def compare(
    first: Path,
    second: Path,
    /,
    *,
    options: RobustnessCompareOptions = RobustnessCompareOptions(),
    output: SavedOutput = SavedOutput(),
) -> None:
    """Compare two models on the questions that both answered, with paired intervals.

    Args:
        first: The baseline: a run's folder, a saved Result, or anything that `rescore` reads.
        second: The other model's run. The differences are its scores less the first's.
    """
    output.check([run / name for run in (first, second) for name in ("", PLAN, RESULT)])
    output.show(robustness.compare(first, second, options=options))


@app.command
def export(folder: Path, /, *, out: Path, options: TranscriptOptions = TranscriptOptions()) -> None:
    """Write a table with one row for each reply: its question, prompt, thinking and verdict.

    Args:
        folder: A run's folder, or anything else that `rescore` reads.
        out: The .csv, .parquet or .jsonl file to write.
    """
    robustness.export(folder, out, options=options)
    note(f"Wrote the transcripts to {out}")


@app.command
def check(
    model: str,
    /,
    *,
    options: PrecheckOptions = PrecheckOptions(),
    output: SavedOutput = SavedOutput(),
) -> None:
    """Check that a model can be submitted to SCORE's leaderboard. No weights are loaded.

    Args:
        model: The model's id on the Hugging Face hub, or its folder.
    """
    output.check()
    output.show(robustness.check_model(model, options=options))
