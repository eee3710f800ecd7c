"""lm-eval's side of generation_peer.py: a job on each line of stdin, its outcome on stdout."""

import json
import sys
import time

import torch
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM


def main() -> None:
    name, threads, clock_name = sys.argv[1:]
    torch.set_num_threads(int(threads))
    clock = getattr(time, clock_name)
    channel, sys.stdout = sys.stdout, sys.stderr
    model = HFLM(name, device="cpu", dtype="float32")
    for job in map(json.loads, sys.stdin):
        model.batch_size_per_gpu = job["batch_size"]
        settings = {"until": [], "max_gen_toks": job["n_new"], "do_sample": False}
        requests = [
            Instance("generate_until", {}, (prompt, settings), index)
            for index, prompt in enumerate(job["prompts"])
        ]
        start = clock()
        texts = model.generate_until(requests, disable_tqdm=True)
        print(json.dumps([clock() - start, texts]), file=channel, flush=True)


if __name__ == "__main__":
    main()
