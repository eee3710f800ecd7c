"""The `steelyard humanlike` commands."""

from pathlib import Path

from cyclopts import App

from steelyard import humanlike
from steelyard.cli.output import ReportOutput, SavedOutput
from steelyard.core.progress import note
from steelyard.core.runs import RESULT, check_run_outputs
from steelyard.humanlike.options import (
    REPLIES,
    TRANSCRIPTS,
    HumanlikeCompareOptions,
    HumanlikeOptions,
    HumanlikeScoreOptions,
)

app = App(name="humanlike", help="Does the model use language as people do? (Humanlikeness)")


@app.command
def run(
    *, options: HumanlikeOptions = HumanlikeOptions(), output: ReportOutput = ReportOutput()
) -> None:
    """Put a model through the experiments, and score it against people.

    The same command resumes a run that was stopped.
    """
    files = [*output.files, options.upstream_json]
    check_run_outputs(options.out, files, [options.data, options.human], [REPLIES, TRANSCRIPTS])
    output.show(humanlike.run(options=options))


@app.command
def score(
    file: Path,
    /,
    *,
    options: HumanlikeScoreOptions = HumanlikeScoreOptions(),
    output: SavedOutput = SavedOutput(),
) -> None:
    """Score a model's replies against people's. No model is run.

    Args:
        file: A model's table of replies, codes or counts, a run's folder or export, or one of the
            HLB leaderboard's results files.
    """
    output.check([file, file / REPLIES, options.human, options.data], [options.upstream_json])
    output.show(humanlike.score(file, options=options))


@app.command
def export(folder: Path, /, *, out: Path) -> None:
    """Write a table with one row for each reply: its stimulus, prompt, thinking, code and tokens.

    Args:
        folder: A run's folder.
        out: The .csv, .parquet or .jsonl file to write.
    """
    humanlike.export(folder, out)
    note(f"Wrote the transcripts to {out}")


@app.command
def compare(
    first: Path,
    second: Path,
    /,
    *,
    options: HumanlikeCompareOptions = HumanlikeCompareOptions(),
    output: SavedOutput = SavedOutput(),
) -> None:
    """Subtract the first model's scores from the second's, with paired intervals.

    Args:
        first: One model's run folder or saved Result.
        second: The other model's run folder or saved Result.
    """
    output.check([first, second, first / RESULT, second / RESULT])
    output.show(humanlike.compare(first, second, options=options))
