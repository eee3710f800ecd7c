"""Sums with options, and scripted models whose scores on them can be worked out on paper."""

import json
import re
import warnings
import zlib

from steelyard import robustness
from steelyard.core import SteelyardWarning
from steelyard.models.generation import Description, Failure, Response


def rows(n=4, options=4, subject=lambda i: "sums"):
    """Question i is `What is i + 100?`, and its right option is number i modulo `options`."""
    return [
        {
            "question": f"What is {i} + 100?",
            "options": [str(i + 100 + 1000 * ((k - i) % options)) for k in range(options)],
            "answer": "ABCDEFGHIJ"[i % options],
            "subject": subject(i),
        }
        for i in range(n)
    ]


def write(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def number(prompt):
    return int(re.search(r"What is (\d+) \+ 100", prompt)[1])


def choosing(prompt, offset):
    """The reply that picks the option which is `offset` thousands above the right one."""
    label = re.search(rf"^(\w+): {number(prompt) + 100 + 1000 * offset}$", prompt, re.MULTILINE)
    return f"The best answer is {label[1]}"


def right(prompt):
    return choosing(prompt, 0)


def erratic(prompt):
    """Right about two times in three, and always the same for the same prompt."""
    return choosing(prompt, max(0, zlib.crc32(prompt.encode()) % 6 - 3))


class Scripted:
    """A back end whose script takes a prompt and gives text, a Response or a Failure."""

    def __init__(self, script, name="scripted"):
        self.script, self.name, self.asked = script, name, []

    def identity(self):
        return {"name": self.name}

    def describe(self):
        return Description(self.name)

    def generate(self, requests):
        for index, request in enumerate(requests):
            self.asked.append(request)
            reply = self.script(request.prompt)
            yield index, reply if isinstance(reply, Response | Failure) else Response(reply)


def quietly(function, *arguments, **options):
    """The warnings are in the Result too."""
    with warnings.catch_warnings(action="ignore", category=SteelyardWarning):
        return function(*arguments, progress=False, **options)


def run(model, data, **options):
    return quietly(robustness.run, Scripted(model) if callable(model) else model, data, **options)


def values(result):
    return {name: score.value for name, score in result.scores.items()}
