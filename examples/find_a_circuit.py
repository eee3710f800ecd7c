"""Which edges of GPT-2 find the indirect object? Scores a circuit beside a random one."""

import steelyard
from steelyard import circuits, tasks

PAIRS = 8  # a few hundred for narrow intervals

model = steelyard.load_model("openai-community/gpt2")
train = tasks.load("ioi", data="starter", split="train", limit=PAIRS)
held_out = tasks.load("ioi", data="starter", split="validation", limit=PAIRS)

for method in ("eap-ig-inputs", "random"):
    circuit = circuits.discover(model, train, method=method)
    cpr = circuits.evaluate(model, held_out, circuit).scores["cpr"]
    print(f"{method}: CPR {cpr.value:.2f} [{cpr.low:.2f}, {cpr.high:.2f}]")
