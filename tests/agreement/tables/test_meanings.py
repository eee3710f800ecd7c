"""Ordinary tables whose columns, rows or scale could be taken for something else."""

import io
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from steelyard import SteelyardError, SteelyardWarning, agreement
from steelyard.agreement import load_catalog, read_scores
from steelyard.agreement.tables.values import ScoreCells, check_scale
from steelyard.agreement.views import models_used
from steelyard.bat import Benchmark
from tests.support.scores import wide_csv, workbook

CASES = Path(__file__).parents[2] / "cases"
CONTROL = pd.read_csv(CASES / "table_clean.csv", index_col="model")["LegalQA"]
MODELS = ["gpt-4", "llama-2-7b", "mistral-7b"]


@pytest.fixture
def read(tmp_path):
    def read(content, name="scores.csv", **options):
        if isinstance(content, pd.DataFrame):
            content = content.to_csv(index=False)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_scores(tmp_path / name, **options)

    return read


@pytest.fixture
def catalogs(shared, monkeypatch):
    monkeypatch.setenv("STEELYARD_DATA", str(shared / "data"))


def beside_quiz(name, cells=(41.5, 12.5, 30.5)):
    return pd.DataFrame({"model": MODELS, "Quiz": [70.5, 50.5, 60.5], name: cells})


def yours(result):
    return next(row for row in result.details["benchmarks"] if row["yours"])


@pytest.mark.parametrize("case", ["clean", "error_rate", "three_seeds"])
def test_the_controls_result_with_every_model_accounted_for(catalogs, case):
    result = agreement.rank(CASES / f"table_{case}.csv", catalog="2024-11")
    assert (yours(result)["value"], yours(result)["shared"]) == (pytest.approx(0.85), 16)
    groups = result.details["your_models"]
    assert [len(groups[key]) for key in ("used", "outside", "unknown")] == [16, 5, 3]
    grid = next(grid for grid in agreement.view(result).summary if grid.title == "Your models")
    assert sorted(row[0] for row in grid.rows) == sorted(CONTROL.index)
    assert models_used(result.details) == "16 of your 24 models were used."


@pytest.mark.parametrize(
    ("case", "column"), [("three_seeds", "LegalQA"), ("one_row_a_question", "correct")]
)
def test_repeated_rows_give_each_models_mean(case, column):
    frame = pd.read_csv(path := CASES / f"table_{case}.csv")
    means = frame.groupby("model", sort=False)[column].mean().tolist()
    table = read_scores(path)
    assert table.benchmarks == (column,)
    assert table.scores[:, 0].tolist() == pytest.approx(means)
    with pytest.warns(SteelyardWarning, match="mean"):
        assert Benchmark(frame, "mine").df.score.tolist() == pytest.approx(means)


RIGHT = np.arange(10) < np.array([[9], [3], [6]])  # [models, questions]
ANSWERS = pd.DataFrame(
    {"model": np.repeat(MODELS, 10), "qid": [*range(10)] * 3, "correct": RIGHT.ravel() * 1}
)
BY_QUESTION = ANSWERS.pivot(index="qid", columns="model", values="correct").reset_index()
MEANS = [0.9, 0.3, 0.6]
RUNS = {
    "true and false": ANSWERS.assign(correct=RIGHT.ravel()),
    "pass and fail": ANSWERS[["model", "qid"]].assign(
        result=np.where(RIGHT, "PASS", "FAIL").ravel()
    ),
    "named questions": ANSWERS.assign(qid="q" + ANSWERS.qid.astype(str)),
    "numbers under another heading": ANSWERS.rename(columns={"qid": "Frage"}),
    "questions called tasks": ANSWERS.drop(columns="qid").assign(task=[*"abcdefghij"] * 3),
    "with the key": ANSWERS.assign(gold=[*"AB"] * 15, prediction=range(30), tokens=range(30)),
    "with a benchmark": ANSWERS.assign(benchmark="Quiz", subject=["law", "art"] * 15),
    "with totals": pd.concat(
        [ANSWERS, pd.DataFrame({"model": MODELS, "qid": "Total", "correct": [9, 3, 6]})]
    ),
    "models in columns": BY_QUESTION,
    "questions in columns": BY_QUESTION.drop(columns="qid").T.add_prefix("Q").reset_index(),
    "named runs": pd.DataFrame(
        {"model": MODELS * 2, "run": [*"aaabbb"], "Quiz": [0.8, 0.1, 0.6, 1, 0.5, 0.6]}
    ),
    "seeds in columns": pd.DataFrame(
        {"model": MODELS, "Quiz seed 1": [0.8, 0.1, 0.6], "Quiz seed 2": [1, 0.5, 0.6]}
    ),
}


@pytest.mark.parametrize("form", RUNS)
def test_questions_and_runs_in_other_forms(read, form):
    table = read(RUNS[form])
    assert (table.models, table.scores.T.tolist()) == (tuple(MODELS), [MEANS])


def test_counts_of_right_answers_are_shares_of_those_asked(read):
    table = read("model,n_correct,n_total\na,45,50\nb,60,200\n")
    assert table.scores.tolist() == [[90], [30]]
    assert read("model,Solved\na,45\nb,60\n").scores.tolist() == [[45], [60]]
    with pytest.raises(SteelyardError, match="If 'wins', 'losses' does"):
        read("model,wins,losses\na,45,5\nb,60,140\n")


def test_checkpoints_are_not_runs(read):
    assert read("model,step,x\na,100,2\na,200,4\n").models == ("a (100)", "a (200)")


def test_fractions_among_percentages_are_named():
    path, cells = CASES / "table_mixed_scales.csv", r"'0\.881'.*'0\.894'.*'0\.842'"
    with pytest.raises(SteelyardError, match=cells):
        read_scores(path)
    with pytest.raises(SteelyardError, match=cells):
        Benchmark(pd.read_csv(path), "mine")


@pytest.mark.parametrize(
    ("cells", "odd"),
    [
        ("55.1 0.623 71.0 12.5", "0.623"),
        ("0.55 0.62 71.3 0.48", "71.3"),
        ("55 0.9 71 0.8 64", "0.9"),
        ("0.042 3.5 7.9 12.1", "0.042"),
        ("0.4 0.9 2.2 7.5 31.0", None),
        ("0.0 0.8 13.3 46.7 80.0", None),
        ("0.9% 55.1 71.0", None),
        ("0.4 0.6 1.3 2.9", None),
    ],
)
def test_a_weak_models_percentage_is_no_fraction(read, cells, odd):
    content = "model,x\n" + "".join(f"m{i},{cell}\n" for i, cell in enumerate(cells.split()))
    if odd:
        with pytest.raises(SteelyardError, match=f"'{odd}' may be"):
            read(content)
    else:
        assert len(read(content).models) == len(cells.split())


@pytest.mark.parametrize("name", ["2024-11", "2024-07", "epoch", "livebench"])
def test_no_real_benchmark_is_taken_for_two_scales(catalogs, name):
    for table in load_catalog(name).tables:
        for column, scores in zip(table.columns, table.scores.T, strict=True):
            cells = list(map(str, scores))
            check_scale(ScoreCells(column, np.arange(len(cells)), cells, str), table.models, scores)


@pytest.mark.parametrize(
    ("better", "names"),
    [
        ("lower", "Error rate|error_rate (%)|WordErrorRate|WER|Top-1 error|val_loss|PPL WikiText"),
        ("lower", "Hallucination Rate|LegalQA (error rate)|LegalBench error rate|RMSE|Latency (s)"),
        ("lower", "Fehlerquote|Attack success rate|% incorrect|Errors per page|Toxicity ↓"),
        ("lower", "WER LegalQA|LegalQA errors|Detection error rate"),
        ("higher", "Error detection|ErrorBench|Loss Aversion|Toxicity F1|1 - error rate|Lossless"),
        ("higher", "1-WER|Score (100 - failure rate)|Task 1 - Accuracy|1-shot accuracy|Memory"),
        ("lower", "1 - accuracy|1-shot error rate|Task 1 - Error rate|Fehler (%)|TER"),
        ("higher", "Error-free rate|Hallucination detection accuracy|Bias ↑|Terror-QA"),
        ("either", "Toxicity|Gender bias|Refusal rate|Hallucination score"),
    ],
)
def test_a_measures_name_gives_its_direction(read, better, names):
    for name in names.split("|"):
        column = read(beside_quiz(name)).columns[1]
        found = "lower" if column.lower_is_better else "higher"
        assert (name, found if column.direction_known else "either") == (name, better)


@pytest.mark.parametrize(
    "content",
    [
        "model,task,error_rate\na,x,3\nb,x,5\na,y,2\nb,y,4\n",
        "model,task,metric,value\na,x,wer,3\nb,x,wer,5\na,y,ppl,2\nb,y,ppl,4\n",
        "model,Perplexity,\n,x,y\na,3,2\nb,5,4\n",
        ",Perplexity,\nmodel,x,y\na,3,2\nb,5,4\n",
        "model,x loss,y loss\na,-3,-2\nb,-5,-4\n",
    ],
)
def test_a_direction_from_elsewhere_in_the_table(read, content):
    assert read(content).oriented.tolist() == [[-3, -2], [-5, -4]]


def test_a_name_that_may_mean_either_direction_gets_no_score_until_it_is_stated(read):
    frame = CONTROL.reset_index().assign(Toxicity=100 - CONTROL.to_numpy())
    table = read(frame)
    with pytest.raises(SteelyardError, match=r"'Toxicity'.*--higher-is-better"):
        agreement.matrix(table, catalog="none")
    with pytest.raises(SteelyardError, match="'Toxicity'"):
        Benchmark(frame, "mine")
    for option, tau in (("lower_is_better", 1), ("higher_is_better", -1)):
        [score] = agreement.matrix(table, catalog="none", **{option: "toxicity"}).scores.values()
        assert score.value == pytest.approx(tau)


def test_a_cost_that_is_named_as_the_benchmark_is_best_when_low(read):
    assert read(beside_quiz("Cost"), columns=["Cost"]).columns[0].lower_is_better


def test_upstream_reverses_nothing_by_its_name():
    table = read_scores(CASES / "table_error_rate.csv", protocol="upstream")
    assert not table.columns[0].lower_is_better


def test_bat_reverses_an_error_rate_once():
    benchmark = Benchmark(pd.read_csv(CASES / "table_error_rate.csv"), "mine")
    scaled = ((CONTROL - CONTROL.min()) / np.ptp(CONTROL)).tolist()
    assert benchmark.df.score.tolist() == pytest.approx(scaled)
    benchmark.normalize_scores_per_scenario(lower_is_better=True)
    assert benchmark.df.score.tolist() == pytest.approx(scaled)


def test_bat_does_not_average_two_metrics():
    frame = pd.DataFrame({"model": "a", "scenario": "x", "metric": ["acc", "f1"], "score": [1, 2]})
    with pytest.raises(SteelyardError, match="several values of 'metric'"):
        Benchmark(frame, "mine")


@pytest.mark.parametrize(
    ("case", "benchmarks"),
    [
        ("table_odd_benchmark_names.csv", ("Other", "CI-Bench", "Price-QA", "Hash-Hop")),
        ("table_count_columns.csv", ("win_rate", "adjusted_win_rate")),
    ],
)
def test_the_benchmarks_of_a_table(case, benchmarks):
    assert read_scores(CASES / case).benchmarks == benchmarks
    assert len(Benchmark(pd.read_csv(CASES / case), "mine").get_scenarios()) == len(benchmarks)


def test_benchmarks_with_odd_names_stay(read):
    names = (
        "Belief Revision|SWE-CI|Cost-Bench|Param-Eval|Price Prediction|Test of Time|N-Queens|"
        "Number Theory|Total Recall|NumGLUE|Bench-SE|Std-QA|Long Context|High|Total|Word Count|"
        "Cost Reasoning|Rank-QA|Length Control|Time horizon|SHA-Crack|Params-QA"
    )
    for name in names.split("|"):
        assert read(beside_quiz(name, (41, 12, 30))).benchmarks == ("Quiz", name)


def test_what_only_describes_a_run_goes(read):
    names = (
        "n|N|num_samples|# questions|Number of runs|wins|Draws|error_count|Quiz (n)|95% CI|ci_low|"
        "Quiz CI|Quiz (95% CI)|Quiz_upper|quiz_var|std_quiz|other_stderr|margin of error|p-value|"
        "Cost per task|Cost ($)|Price per 1M tokens|price_input|Active params (B)|avg_length|"
        "Output tokens|Time (s)|commit hash|Quiz error|Context length|Quiz rank|"
        "quiz_correct|other_samples"
    )
    for name in names.split("|"):
        assert (name, read(beside_quiz(name, (4, 2, 3))).benchmarks) == (name, ("Quiz",))


@pytest.mark.parametrize(
    "content",
    [
        "model,task,metric,value\na,x,acc,7\na,x,acc_stderr,2\nb,x,acc,5\nb,x,acc_stderr,3\n",
        "benchmark,gpt-4,o3 high\nx,7,5\nstderr,2,3\nn_questions,90,80\n",
    ],
)
def test_rows_of_counts_and_errors_are_no_benchmarks(read, content):
    assert read(content).scores.tolist() == [[7], [5]]


def test_real_leaderboards(shared):
    alpaca = read_scores(shared / "data/users/alpaca_eval2.csv")
    assert alpaca.benchmarks == ("win_rate", "discrete_win_rate", "length_controlled_winrate")
    frame = pd.read_csv(shared / "data/users/alpaca_eval2.csv")
    np.testing.assert_allclose(alpaca.errors[:, 2], frame.lc_standard_error)
    readme = read_scores(shared / "data/users/stumpp_README.md")
    assert readme.scores.shape == (52, 14)
    assert readme.scores[readme.models.index("vicuna-13b"), 0] == 1169


@pytest.mark.parametrize(
    "name",
    ["Total", "TOTAL:", "Average (3 models)", "Avg. score", "**Mean**", "All models", "平均"],
)
def test_a_summary_row_is_no_model(read, name):
    content = f"model,x,wins\nMean Teacher,2,4\nMax,3,7\n{name},2.5,5.5\n".replace("Max", "b")
    assert wide_csv(read(content)) == "model,x\nMean Teacher,2\nb,3\n"
    assert len(Benchmark(pd.read_csv(io.StringIO(content)), "mine").df) == 2


@pytest.mark.filterwarnings("ignore:The z-scores compare only")
def test_a_column_of_averages_is_no_member(read):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 3)), columns=[*"xyz"])
    frame = frame.assign(model=[f"m{i}" for i in range(30)])
    parts = agreement.rank(read(frame), catalog="none").scores
    summed = agreement.rank(read(frame.assign(Average=frame.x + frame.y + frame.z)), catalog="none")
    assert [summed.scores[name] for name in "xyz"] == [parts[name] for name in "xyz"]


def test_of_two_sheets_one_must_be_chosen(read):
    with pytest.raises(SteelyardError, match=r"'old run', 'final'.*--sheet"):
        read_scores(CASES / "table_two_sheets.xlsx")
    final = read_scores(CASES / "table_two_sheets.xlsx", sheet="final")
    assert final.scores[:, 0].tolist() == CONTROL.tolist()
    scores, sizes = [["model", "x"], ["a", 3], ["b", 4]], [["model", "params"], ["a", 7]]
    assert read(workbook(Sizes=sizes, Scores=scores)).benchmarks == ("x",)
    with pytest.raises(SteelyardError, match="'Old', 'New'"):
        read(workbook(Old=scores, New=[*scores, ["c", "5..1"], ["d", 1, 2]]))


def markdown(heading, *rows):
    lines = [f"| {row.replace(',', ' | ')} |" for row in (rows[0], "---,---", *rows[1:])]
    return f"## {heading}\n\nSee a | b.\n\n" + "\n".join(lines) + "\n\n"


def test_the_tables_of_a_document(read):
    assert read_scores(CASES / "table_two_tables.md").scores.tolist() == [
        [41, 12.5],
        [52.5, 20],
        [63, 35.5],
    ]
    dev, test = (
        markdown(name, "Model,x", f"a,{x}", "b,4") for name, x in [("Dev", 2), ("Test", 3)]
    )
    about = markdown("Data", "Benchmark,Choices,Words", "x,4,80", "y,2,60")
    sizes = markdown("Sizes", "Model,Params", "a,7")
    more = markdown("More", "System,x,y", "c,5,6")
    text = "[![badge](b.svg)](u)\n" + "Prose.\n" * 300 + about + sizes + dev + more
    assert wide_csv(read(text, "README.md")) == "model,x,y\na,2,\nb,4,\nc,5,6\n"
    with pytest.raises(SteelyardError, match=r"'Dev', 'Test' give 'a' different.*--sheet"):
        read(dev + test)
    assert read(dev + test, sheet="test").scores.tolist() == [[3], [4]]


def test_every_table_of_a_paper_is_read(read):
    tabular = r"\begin{tabular}{ll} Model & NAME \\ a & 2 \\ b & 3 \end{tabular}" + "\n"
    assert read(re.sub("NAME", "x", tabular) + re.sub("NAME", "y", tabular)).benchmarks == (
        "x",
        "y",
    )


def test_names_as_papers_write_them(catalogs):
    path = CASES / "table_paper_names_2026.csv"
    with pytest.warns(SteelyardWarning, match="Under 10"):
        result = agreement.rank(path, catalog="livebench")
    assert yours(result)["shared"] == 9
    assert result.details["matches"]["Grok 4"] == ["grok-4-0709"]
    with pytest.raises(SteelyardError, match="12 of your 12") as refusal:
        agreement.rank(path, catalog="2024-11")
    assert "have not run" not in str(refusal.value)
    assert "may be '" not in str(refusal.value)
