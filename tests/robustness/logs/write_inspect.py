"""Have Inspect write the logs in inspect/. Run it with Inspect's Python, in an empty folder."""

import re
from collections import Counter
from pathlib import Path
from zipfile import ZipFile

from inspect_ai import Task, eval
from inspect_ai.dataset import MemoryDataset, Sample
from inspect_ai.model import ContentReasoning, ContentText, ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import choice, includes, match, model_graded_qa
from inspect_ai.solver import generate, multiple_choice, prompt_template, system_message

CAPITALS = {"Norway": "Oslo", "Italy": "Rome", "Peru": "Lima", "Egypt": "Cairo"}
CITIES = list(CAPITALS.values())


def blank_tracebacks(path):
    """They name the folders of the machine. Inspect has taught `zipfile` its compression."""
    with ZipFile(path) as old:
        members = [(member, old.read(member)) for member in old.infolist()]
    with ZipFile(path, "w") as new:
        for member, data in members:
            new.writestr(member, re.sub(rb'("traceback\w*": ?)"(?:[^"\\]|\\.)*"', rb'\1""', data))


def run(name, task, script, model="first", **options):
    asked = Counter()

    def reply(messages, *_):
        asked[prompt := messages[-1].text] += 1
        output = script(prompt, asked[prompt])
        if isinstance(output, str):
            output = ModelOutput.from_content(model, output)
        output.usage = output.usage or ModelUsage(input_tokens=20, output_tokens=4, total_tokens=24)
        return output

    options |= {"log_format": name.rpartition(".")[2], "max_samples": 1, "display": "none"}
    mock = get_model(f"mockllm/{model}", custom_outputs=reply, memoize=False)
    (log,) = eval(task, mock, log_dir="new", **options)
    (path := Path("inspect", name)).parent.mkdir(parents=True, exist_ok=True)
    Path(log.location).rename(path)
    if not log.results or log.results.completed_samples < log.results.total_samples:
        blank_tracebacks(path)
    print(name, log.status, log.results and log.results.scores[0].metrics["accuracy"].value)


def capitals(name, wording, seed, **solver):
    samples = [
        Sample(f"Capital of {land}?", list(CITIES), "ABCD"[at], metadata={"subject": "cities"})
        for at, land in enumerate(CAPITALS)
    ]
    dataset = MemoryDataset(samples)
    if seed:
        dataset.shuffle_choices(seed)
    template = wording + " {question}\n{choices}"
    return Task(
        dataset, solver=multiple_choice(template=template, **solver), scorer=choice(), name=name
    )


def choosing(**mistakes):
    """Egypt's capital is always Rome, and other mistakes are made under the wording `Hurry`."""

    def script(prompt, _):
        believed = CAPITALS | {"Egypt": "Rome"} | (mistakes if "Hurry" in prompt else {})
        city = believed[re.search(r"of (\w+)", prompt)[1]]
        return "ANSWER: " + re.search(rf"(\w)\) {city}", prompt)[1]

    return script


run("choices/plain.eval", capitals("capitals_plain", "Pick.", 1), choosing())
run("choices/hurried.eval", capitals("capitals_hurried", "Hurry.", 2), choosing(Peru="Oslo"))
run("other_model.eval", capitals("capitals", "Hurry.", 3), choosing(Peru="Oslo"), "second")
run("solver_shuffle.eval", capitals("capitals", "Pick.", None, shuffle=True), choosing())


def adding(prompt, turn):
    """1 + 10 is always right, 2 + 10 is wrong once, and 3 + 10 is cut off once and fails once."""
    number = int(prompt[0])
    if (number, turn) == (3, 3):
        raise RuntimeError("The server is down.")
    if (number, turn) == (3, 2):
        return ModelOutput.from_content("first", "Let me see", "max_tokens")
    total = 99 if (number, turn) == (2, 1) else number + 10
    content = [ContentReasoning(reasoning="Perhaps 7."), ContentText(text=f"The answer is {total}")]
    output = ModelOutput.from_content("first", content)
    output.usage = ModelUsage(input_tokens=9, output_tokens=12, reasoning_tokens=5, total_tokens=21)
    return output


def sums():
    samples = [Sample(f"{n} + 10?", target=str(n + 10), id=f"sum{n}") for n in (1, 2, 3)]
    solver = [system_message("Be brief."), generate()]
    return Task(samples, solver=solver, scorer=match(numeric=True), name="sums", epochs=3)


run("epochs.eval", sums(), adding, fail_on_error=False, temperature=0.9, max_tokens=50)
run("stopped.eval", sums(), lambda prompt, _: adding(prompt, 3))

REPLIES = {"Big Apple?": "It is NYC.", "Eternal City?": "Paris"}
names = [Sample("Big Apple?", target=["New York", "NYC"]), Sample("Eternal City?", target="Rome")]
solver = [prompt_template("{prompt}"), generate()]
run(
    "names.json",
    Task(names, solver=solver, scorer=includes(), name="names"),
    lambda p, _: REPLIES[p],
)

judge = model_graded_qa(template="Grade {answer} by {criterion}", instructions="Be fair.")
essays = Task([Sample("Why sleep?", target="Mentions rest")], scorer=judge, name="essays")
run("rubric.eval", essays, lambda p, _: "GRADE: C" if "Grade" in p else "To recover.")
