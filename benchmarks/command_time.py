"""The wall time of short commands, each in a fresh process.

    python benchmarks/command_time.py [--busy 2]

The models should be in the cache. The first line is for scale: Python importing torch and a model
of transformers, with nothing of ours. With `--busy`, that many endless loops compete for the cores.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack

FEW_PAIRS = "--task ioi --model gpt2 --data starter --limit 4"
SMALL_MODEL = "--model HuggingFaceTB/SmolLM2-135M-Instruct --responses responses --out run"
FEW_QUESTIONS = "--data starter --limit 2 --dataset mmlu_pro --task choice-order --max-tokens 8"
COMMANDS = {
    "the imports alone": "-c __import__('transformers').GPT2LMHeadModel",
    "--help": "-m steelyard --help",
    "circuits discover": f"-m steelyard circuits discover {FEW_PAIRS} --out circuit.json",
    "circuits evaluate": f"-m steelyard circuits evaluate circuit.json {FEW_PAIRS}",
    "robustness run": f"-m steelyard robustness run {SMALL_MODEL} {FEW_QUESTIONS}",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--busy", type=int, default=0, help="how many loops to run meanwhile")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as loops:
        for _ in range(arguments.busy):
            loop = loops.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            loops.callback(loop.kill)
        print("| Command | Seconds | CPU seconds |\n|---|---|---|")
        for name, words in COMMANDS.items():
            start, before = time.perf_counter(), sum(os.times()[2:4])
            command = [sys.executable, *words.split()]
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
            assert done.returncode == 0, done.stderr
            wall, busy = time.perf_counter() - start, sum(os.times()[2:4]) - before
            print(f"| {name} | {wall:.1f} | {busy:.1f} |", flush=True)


if __name__ == "__main__":
    main()
