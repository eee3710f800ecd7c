"""One table of scores, in every form in which it may be saved."""

import io
import json

import numpy as np
import pandas
import pytest

from steelyard import SteelyardError
from steelyard.agreement import read_scores
from steelyard.agreement.tables import table as score_table
from steelyard.agreement.tables.values import AmbiguousTableError
from steelyard.core import rows, table_formats
from tests.support.scores import wide_csv, workbook

CLEAN = "model,MMLU,GSM8K\nGPT-4,86.4,92\nLlama 2 (70B),68.9,\nMistral-7B,60.1,52.2\n"
FRAME = pandas.read_csv(io.StringIO(CLEAN))
LONG = FRAME.melt("model", var_name="scenario", value_name="score")
LINES = CLEAN.splitlines()


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "scores.txt"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_scores(path, **options)

    return read


def with_column(name, *cells):
    return "".join(f"{cell},{line}\n" for cell, line in zip([name, *cells], LINES, strict=True))


CELLS = [
    ["Model", "MMLU", "GSM8K"],
    ["GPT-4", 0.864, 92],
    ["Llama 2 (70B)", 0.689],
    ["Mistral-7B", "60.1", 52.2],
]
LATEX = r"""\begin{table}\caption{Ours \& theirs}
\begin{tabular}{@{}l cc@{}} \toprule
& \multicolumn{2}{c}{Accuracy} \\ \cmidrule(lr){2-3}
\textbf{Model} & MMLU & \makecell{GSM8K} \\ \midrule
GPT-4~\citep{gpt4} & \textbf{86.4}$^{\dagger}$ & $92_{\pm 0.3}$ \\ % the best
% Old & 1 & 2 \\
\multicolumn{3}{l}{\textit{Open weights}} \\
Llama 2 (70B) & \underline{68.9}\% & -- \\[2pt]
\rowcolor{gray!10} Mistral-7B & 60.1\textsuperscript{2} &
  52.2{\tiny$\pm$1} \\ \bottomrule
\end{tabular}\end{table}"""

FORMS = {
    "semicolons and decimal commas": (
        CLEAN.replace(",", ";").replace(".", ","),
        "commas are decimal",
    ),
    "quoted decimal commas": (FRAME.to_csv(index=False, decimal=","), "commas are decimal"),
    "tabs": (CLEAN.replace(",", "\t"), "tabs"),
    "utf-16 from Excel": (CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"), "tabs"),
    "mark, spaces and blank rows": (
        "\ufeff" + CLEAN.replace(",", " , ").replace("\n", "\r\n,,\r\n\r\n"),
        "",
    ),
    "titles": (
        'sep=,\n"Best" models, 2024\nName,Our board\nSeed,42\nModel,all\n' + CLEAN,
        "line 6",
    ),
    "titles with commas over semicolons": (
        "A, b\nc, d\n" + CLEAN.replace(",", ";").replace(".", ","),
        "line 3",
    ),
    "footnotes": (
        CLEAN + "\n* as reported, not rerun\nSource: our runs, 2024\nThanks\n",
        "remarks",
    ),
    "a closing sentence": (CLEAN + "All scores are accuracies, and more is better.\n", "remarks"),
    "each line in one cell": ("".join(f'"{line}"\r\n' for line in LINES), ""),
    "votes": (with_column("Votes", '"70,123"', '"9,100"', 5), "'Votes'"),
    "another heading": (CLEAN.replace("model", "Model Name"), "'Model Name'"),
    "an unknown heading": (CLEAN.replace("model", "Contestant"), "'Contestant'"),
    "no heading": (CLEAN.replace("model", ""), "column 1"),
    "models last": (FRAME[["MMLU", "GSM8K", "model"]].to_csv(index=False), ""),
    "an index": (FRAME.to_csv(), "index"),
    "an index saved twice": (pandas.read_csv(io.StringIO(FRAME.to_csv())).to_csv(), "index"),
    "row numbers from R": (FRAME.to_csv(index_label=False), "index"),
    "ranks": (with_column("Rank", 1, 2, 3), "'Rank'"),
    "sizes": (with_column("#Params (B)", "?", 70, 7), "Params"),
    "makers": (with_column("Lab", "OpenAI", "Meta", "Mistral"), "text: 'Lab'"),
    "a summary row": (CLEAN + "Average,71.8,72.1\n", "'Average'"),
    "sections": (CLEAN.replace("Llama", "Open weights,,\nLlama"), "'Open weights'"),
    "a repeated header": (CLEAN.replace("Llama", LINES[0] + "\nLlama"), ""),
    "a table under another": (
        "model,MMLU\nGPT-4,86.4\nLlama 2 (70B),68.9\nMistral-7B,60.1\n\n"
        "Model,GSM8K\nGPT-4,92\nMistral-7B,52.2\n",
        "further table",
    ),
    "groups above": (",Knowledge,Maths\n" + CLEAN, "line 2"),
    "groups in the header": (CLEAN.replace("MMLU,GSM8K", "Accuracy,\n,MMLU,GSM8K"), "two rows"),
    "units below": (CLEAN.replace("GSM8K", "GSM8K\n,5-shot,8-shot"), "two rows"),
    "a short row": (CLEAN.replace("68.9,", "68.9"), "end early"),
    "two runs": (CLEAN.replace("86.4", "86.1") + "GPT-4,86.7,\n", "repeats 'GPT-4'"),
    "links": (
        CLEAN.replace("GPT-4", "[**GPT-4**](https://x.org/a_(b))").replace(
            "Mistral-7B", "<a href='u'>Mistral-7B</a> <a href='v'>📑</a>"
        ),
        "",
    ),
    "transposed": (FRAME.set_index("model").T.to_csv(index_label="Benchmark"), "in rows"),
    "transposed with no heading": (FRAME.set_index("model").T.to_csv(), "in rows"),
    "transposed under Model": (FRAME.set_index("model").T.to_csv(index_label="Model"), "in rows"),
    "transposed with settings": (
        "Category,Task,Shots,GPT-4,Llama 2 (70B),Mistral-7B\n,Params,,?,70,7\n"
        "General,MMLU,5,86.4,68.9,60.1\nMath,GSM8K,8,92,-,52.2\n",
        "Params",
    ),
    "long": (LONG.to_csv(), "one score"),
    "long in other words": (
        LONG.set_axis(["LLM", "Task", "Accuracy"], axis=1).to_csv(sep=";", decimal=","),
        "'Task'",
    ),
    "long in unknown words": (
        LONG.set_axis(["model", "exam", "points"], axis=1).to_csv(),
        "'exam'",
    ),
    "long in two spellings": (LONG.to_csv().replace("B,MMLU", "B,mmlu"), "one benchmark"),
    "markdown": (
        "# Results\n\n"
        + "\n".join(f"| {x.replace(',', ' | ')} |" for x in [LINES[0], ":--,--:,-", *LINES[1:]]),
        "Markdown",
    ),
    "latex": (LATEX, "LaTeX"),
    "printed by pandas": (FRAME.to_string(), "spaces"),
    "json": (FRAME.to_json(orient="records"), ""),
    "json by model": (FRAME.set_index("model").to_json(orient="index"), "column 1"),
    "json by benchmark": (json.dumps(FRAME.set_index("model").to_dict()), None),
    "parquet": (FRAME.to_parquet(), ""),
    "excel": (workbook(Notes=[["About"]], Scores=[["Title"], [], *CELLS]), "'Notes'"),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_table_as_people_save_it(read, form):
    content, note = FORMS[form]
    table = read(content)
    assert wide_csv(table) == CLEAN
    assert (note or "") in " ".join(table.notes)


def test_a_clean_table_needs_no_notes(read):
    assert read(CLEAN).notes == ()


@pytest.mark.parametrize(
    ("cell", "score", "error"),
    [
        ("85.2%", 85.2, None),
        ("85,2 %", 85.2, None),
        ("85.2 ± 0.3", 85.2, 0.3),
        ("85.2%+/-0.3%", 85.2, 0.3),
        ("85.2 (±0.3)", 85.2, 0.3),
        ("85.2 (+1.3)", 85.2, None),
        ("1287 +3/-4", 1287, None),
        ("**85.2**†", 85.2, None),
        ("85.2²", 85.2, None),
        ("<b>85.2</b><sup>1</sup>", 85.2, None),
        ("\u22121.5e-3", -0.0015, None),
        ("1,234.5", 1234.5, None),
        ("1.234,5", 1234.5, None),
        ("1\u202f234,5", 1234.5, None),
        ("0,852", 0.852, None),
        (".5", 0.5, None),
        *[(gap, np.nan, None) for gap in ("-", "\u2013", "—", "N/A", "n.a.", "NaN", "#N/A", " ")],
    ],
)
def test_score_cells(read, cell, score, error):
    table = read(f"model\tx\ty\na\t{cell}\t1\nb\t7\t2\n")
    np.testing.assert_equal(table.scores[:, 0], [score, 7])
    assert (None if table.errors is None else table.errors[0, 0]) == error


@pytest.mark.parametrize(
    "cell",
    [
        "oops",
        "inf",
        "1_000",
        "<0.1",
        "85.2/90.1",
        "1.2.3",
        "3-4",
        "85 2",
        "7B",
        "2024-05-13",
        "1,23,4",
        "#DIV/0!",
        "85<sub>3</sub>",
        "1e999",
    ],
)
def test_what_is_no_number_is_named_by_row_and_column(read, cell):
    with pytest.raises(SteelyardError, match=r"line 3 \('b'\), column 'y'"):
        read(f"model\tx\ty\na\t1\t2\nb\t3\t{cell}\n")


@pytest.mark.parametrize(
    ("content", "options", "first"),
    [
        ("model;x\na;1,287\nb;1,1", {}, 1.287),
        ("model;x;y\na;1,287;0,5\nb;1,100;1", {}, 1.287),
        ("model;x;y\na;1.287;0,5\nb;1.100;1", {}, 1287),
        ('model,x,y\na,"1,287",0.5\nb,"1,100",1', {}, 1287),
        ('model,x\na,"1,287"\nb,987', {}, 1287),
        ('model,Arena Elo\na,"1,287"\nb,"1,100"', {}, 1287),
        ("model;x\na;1.287\nb;1.100", {}, 1.287),
        ("model;x\na;1,287\nb;1,100", {"decimal": "comma"}, 1.287),
        ("model;x\na;1,287\nb;1,100", {"decimal": "point"}, 1287),
    ],
)
def test_three_digits_after_a_mark(read, content, options, first):
    assert read(content, **options).scores[0, 0] == first


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (" \n", "is empty"),
        (",,\n,,\n", "is empty"),
        ("model,x\n", "no rows"),
        ("model\na\nb\n", "no column that holds scores"),
        ("x,y\n1,2\n3,4\n", "no model column; found 'x', 'y'"),
        ("city,people\nOslo,2\nGhent,4\n", "no model column"),
        ("scenario,score\nmmlu,2\ngsm8k,4\n", "no model column"),
        ("GPT-4,86.4\nClaude 2,78.5\n", "no model column"),
        ("model,x\na,good\nb,bad\n", "line 2, column 'x': 'good' is not a number"),
        ("model,task,score\na,t,1\nb,t,high\n", r"line 3 \('b' on 't'\), column 'score'"),
        ("model,task,score\na,t,1\nb,,2\n", "line 3, column 'task'"),
        ("model,task,score\na,t,1\n,u,2\nb,t,1\n,u,2\n", "line 3 has a score and no name"),
        ("task,a,b\nt,1,2\nu,3,x\n", r"line 3 \('u'\), column 'b'"),
        ("model,x,x\na,1,2\n", "'x' appears twice"),
        ("model,x\na,85,2\nb,70,1\n", "line 2: there are more cells"),
        ("model,x,y\na,85,2,\nb,70,1\n", "line 2: there are more cells"),
        ("model,x,\na,85,2\nb,70,1\n", "column 3 holds numbers and has no name"),
        ('model,x\n"a,1\nb,2\n', "line 2: .*quotation marks"),
        ("model;x\na;1,287\nb;1,100\n", "may be 1.287 or 1287"),
        ("model;x;y\na;7.125;0,5\nb;9;1\n", "may be 7.125 or 7125"),
        ("model,x\na,85%\nb,0.7\n", "line 3 .*may be a fraction"),
        ("model,x\na,-\nb,-\n", "no column that holds scores"),
        ("model,rank\na,1\nb,2\n", "If 'rank' does"),
        ("model  x  y\na  1  2\nb     3\n", "rows differ in length"),
        ("<html><table>", "web page"),
        (workbook(S=[["model", "x"], ["a", 1], ["b", "=B2+1"]]), r"sheet 'S', row 3 .*'=B2\+1'"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "workbook",
)
def test_a_bad_table_gets_its_cause(read, content, message):
    with pytest.raises(SteelyardError, match=message):
        read(content)


@pytest.mark.parametrize(
    ("module", "limit", "message"),
    [
        (table_formats, "MAX_LINES", "2 lines"),
        (rows, "MAX_CELLS", "2 cells"),
        (score_table, "MAX_MODELS", "limits are 2 models"),
    ],
)
def test_limits(read, monkeypatch, module, limit, message):
    monkeypatch.setattr(module, limit, 2)
    with pytest.raises(SteelyardError, match=message):
        read(CLEAN)


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("model,WER ↓\na,3\na,2\nb,5", {}),
        ("model,WER (lower is better)\na,3\na,2\nb,5", {}),
        ("model,WER\na,3\na,2\nb,5", {"lower_is_better": ["wer"]}),
        ("model,task,score,higher_is_better\na,t,3,False\na,t,2,\nb,t,5,no", {}),
    ],
)
def test_repeated_scores_give_their_mean_and_upstream_their_best(read, content, options):
    assert read(content, **options).oriented.tolist() == [[-2.5], [-5]]
    table = read(content, protocol="upstream", **options)
    assert (table.scores.tolist(), table.oriented.tolist()) == ([[2], [5]], [[-2], [-5]])


def test_a_direction_is_stated_for_a_benchmark_of_the_table(read):
    table = read("model,perplexity\na,3\nb,5", higher_is_better=["Perplexity"])
    assert not table.columns[0].lower_is_better
    with pytest.raises(SteelyardError, match="Did you mean 'perplexity'"):
        read("model,perplexity\na,3\nb,5", lower_is_better=["perplexty"])


@pytest.mark.parametrize(
    "content",
    [
        "model,x,y,x_stderr,y (SE)\na,1,2,0.1,0.2",
        "model,x,±,y,±\na,1,0.1,2,0.2",
        "model,task,score,stderr\na,x,1,0.1\na,y,2,0.2",
        "model,task,score\na,x,0 ± 0.05\na,x,1 ± 0.15\na,y,2 ± 0.2",
    ],
)
def test_standard_errors_stay_with_their_scores(read, content):
    table = read(content)
    assert (table.benchmarks, table.errors.tolist()) == (("x", "y"), [[0.1, 0.2]])


def test_one_name_in_several_sizes_is_several_models(read):
    table = read("Model,Size,x\nLlama 2,7B,1\nLlama 2,13B,2\nMPT,7B,3")
    assert table.models == ("Llama 2 (7B)", "Llama 2 (13B)", "MPT")


def test_metrics_and_sources_divide_a_benchmark(read):
    table = read(
        "model,scenario,metric,score,source,tag\n"
        "a,x,acc,1,s,math\na,x,f1,2,s,math\na,y,acc,3,s,\na,y,acc,4,t,\na,z,acc,5,s,\nb,z,acc,6,t,"
    )
    assert [(column.name, column.source, column.tag) for column in table.columns] == [
        ("x (acc)", "s", "math"),
        ("x (f1)", "s", "math"),
        ("y (s)", "s", ""),
        ("y (t)", "t", ""),
        ("z", "scores.txt", ""),
    ]


def test_a_long_table_of_one_benchmark_goes_by_that_benchmark(read):
    assert read("model,task,accuracy\na,x,1\nb,x,2").benchmarks == ("x",)


def test_a_column_with_fractions_is_a_benchmark_whatever_its_name(read):
    assert read("model,POS,NER,Year\na,97.1,90,2023\nb,96,91,2024").benchmarks == ("POS", "NER")


def test_a_constant_column_stays_and_is_reported(read):
    table = read("model,x,y\na,1,5\nb,2,5")
    assert table.benchmarks == ("x", "y")
    assert "no two models differ in 'y'" in table.notes[0]


def test_options_settle_what_the_file_leaves_open(read):
    content = "who,votes,y\np,1,2\nq,3,4"
    assert (
        wide_csv(read(content, model_column="WHO", columns=["votes"])) == "model,votes\np,1\nq,3\n"
    )
    assert wide_csv(read(",u,v\np,1,2\nq,3,4", layout="transposed")) == "model,p,q\nu,1,3\nv,2,4\n"
    book = workbook(A=[["model", "x"], ["a", 1]], B=[["model", "y"], ["a", 2]])
    assert read(book, sheet="b").benchmarks == ("y",)


def test_the_example_says_that_it_is_simulated():
    table = read_scores("starter")
    assert table.scores.shape == (24, 8)
    assert "simulated" in table.notes[0]


def test_a_plain_space_may_group_thousands(read):
    assert read("model;Elo\na;1 234,5\nb;987,5\n").scores.ravel().tolist() == [1234.5, 987.5]


def test_columns_that_look_like_models_are_remarked_on(read):
    text = "model,gpt-4,claude-2\nfirst,1,2\nsecond,3,5\n"
    assert "--layout transposed" in read(text).notes[0]
    assert read(text, layout="wide").notes == ()


def test_a_model_is_not_taken_for_a_description_by_its_owner(read):
    assert read("benchmark,org/net,gpt-4\nfirst,1,2\nsecond,3,5\n").models == ("org/net", "gpt-4")


@pytest.mark.parametrize(
    ("content", "option", "choices"),
    [
        ("who,lab,x\np,u,1\nq,v,3", "model_column", ["who", "lab", "x"]),
        ("model,votes\na,10\nb,30", "column", ["votes"]),
        ("model;x\na;1,234\nb;2,345", "decimal", ["point", "comma"]),
    ],
)
def test_an_ambiguity_names_the_option_that_settles_it(read, content, option, choices):
    with pytest.raises(AmbiguousTableError) as raised:
        read(content)
    assert (raised.value.option, raised.value.choices) == (option, choices)
    assert read(content, **{option: choices[0]}).scores.shape == (2, 1)


def test_a_chosen_column_may_be_a_benchmark_of_several_runs_or_one_run(read):
    content = "model,x seed 1,x seed 2,y\na,10,20,1\nb,30,50,2"
    assert wide_csv(read(content, column=["x"])) == "model,x\na,15\nb,40\n"
    assert wide_csv(read(content, column=["x seed 2"])) == "model,x seed 2\na,20\nb,50\n"
