"""How long `steelyard robustness rescore` takes on 100,000 multiple-choice responses.

    python benchmarks/robustness_rescore.py

A scripted model answers 4,000 ten-option questions in all 25 variants, each response different and
about 1,200 characters long. The responses are saved as a run of ours and as lm-eval's samples
files. Each is rescored by the whole command, with both protocols and every interval, beside a
process that only parses the same files as JSON.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import psutil

from steelyard import robustness
from steelyard.core import SteelyardWarning
from steelyard.models.generation import Description, Request, Response
from steelyard.robustness.plan import RunPlan

STEPS = (
    "First we set out what is given, which is {n} units in all.",
    "Option {letter} looks plausible, but a closer look shows that it leaves out a term.",
    "**Step {n}:** substituting gives $x = \\frac{{{n}}}{{7}}$, so the rate must be constant.",
    "I should check whether ({letter}) is consistent with the second condition.",
    "- {letter}: this would hold only if the total were {n}, and the answer depends on it.",
)
ENDINGS = (
    *["The best answer is {letter}."] * 6,
    "The best answer is: **{letter}**",
    "So the correct option is ({letter}).",
    "Final answer: $\\boxed{{{letter}}}$",
    "That leaves the matter open.",
)
PARSE = (
    "import json, pathlib, sys\n"
    "for file in pathlib.Path(sys.argv[1]).rglob('*.jsonl'):\n"
    "    for line in file.open('rb'): json.loads(line)"
)


def reply(request: Request) -> str:
    draws = random.Random(request.key)
    lines = [*draws.choices(STEPS, k=15), draws.choice(ENDINGS)]
    return "\n".join(
        line.format(n=draws.randrange(1000), letter=draws.choice("ABCDEFGHIJ")) for line in lines
    )


class Scripted:
    def identity(self) -> dict[str, str]:
        return {"model": "scripted"}

    def describe(self) -> Description:
        return Description("scripted")

    def generate(self, requests: Sequence[Request]) -> Iterator[tuple[int, Response]]:
        return enumerate(Response(reply(request)) for request in requests)


def write_run(folder: Path, n_questions: int) -> None:
    rows = (
        {
            "question_id": i,
            "question": f"Which of these is {i} squared? " + "Take care over it. " * 10,
            "options": [f"about {i * i + k - i % 10} units" for k in range(10)],
            "answer_index": i % 10,
            "category": f"subject {i % 14}",
        }
        for i in range(n_questions)
    )
    data = folder.with_suffix(".jsonl")
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    with warnings.catch_warnings(action="ignore", category=SteelyardWarning):
        robustness.run(Scripted(), data, out=folder, templates="starter", progress=False)


def write_samples(run: Path, folder: Path) -> None:
    """The same responses, laid out as lm-eval does."""
    plan = RunPlan.read(run)
    (part,) = plan.parts
    with ExitStack() as stack:
        files = {}
        for column, variant in enumerate(part.variants):
            task = variant.task.replace("choice", "option")
            seed = f"seed_{variant.label}" if task == "non_greedy" else "greedy"
            path = folder / seed / f"samples_score_{task}_robustness_mmlu_pro_2025-01-01.jsonl"
            if path not in files:
                path.parent.mkdir(parents=True, exist_ok=True)
                files[path] = stack.enter_context(path.open("w"))
            for row, question in enumerate(part.questions.questions):
                gold = variant.exchange(question).get(question.gold, question.gold)
                doc = vars(variant.template) | {
                    "question_id": question.id,
                    "question": question.text,
                    "category": question.category,
                    "options": variant.options(question),
                    "answer_index": ord(gold) - ord("A"),
                    "original_answer_index": ord(question.gold) - ord("A"),
                    {"option_order": "always_same_option"}.get(task, "prompt_id"): variant.label,
                }
                request = plan.decoding.apply(part.request(row, column), variant)
                text, arguments = reply(request), {"gen_args_0": {"arg_0": request.prompt}}
                line = {"doc": doc, "arguments": arguments, "resps": [[text]]}
                print(json.dumps(line | {"filtered_resps": [text]}), file=files[path])


def timed(*arguments: str | Path) -> tuple[float, float, str]:
    """Wall seconds, CPU seconds and the output of a Python process."""

    def clocks() -> tuple[float, float]:
        used = psutil.Process().cpu_times()
        return time.perf_counter(), used.children_user + used.children_system

    before = clocks()
    done = subprocess.run([sys.executable, *arguments], check=True, capture_output=True, text=True)
    after = clocks()
    return after[0] - before[0], after[1] - before[1], done.stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--questions", type=int, default=4000)
    parser.add_argument("--keep", type=Path, help="a new folder in which to leave the files")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root = options.keep or Path(scratch)
        root.mkdir(exist_ok=True)
        write_run(root / "ours", options.questions)
        write_samples(root / "ours", root / "lm-eval")
        scores = []
        for name in ("ours", "lm-eval"):
            wall, cpu, out = timed(
                "-m", "steelyard", "robustness", "rescore", root / name, "--json"
            )
            _, floor, _ = timed("-c", PARSE, root / name)
            result = json.loads(out)
            scores.append(result["scores"])
            print(
                f"{name}: {result['details']['datasets']['mmlu_pro']['responses']:,} responses in "
                f"{wall:.1f} s ({cpu:.1f} s of CPU, {cpu / floor:.1f} times parsing the JSON alone)"
            )
    if scores[0] != scores[1]:
        sys.exit("The two layouts gave different scores.")


if __name__ == "__main__":
    main()
