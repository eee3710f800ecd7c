"""Have lm-eval write the files in lm_eval/. Run it with lm-eval's Python, in an empty folder."""

import json
import re
import subprocess
import sys
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

CAPITALS = {"Norway": "Oslo", "Italy": "Rome", "Peru": "Lima", "Egypt": "Cairo"}
DOCUMENTS = {
    "sums": [{"question": f"{n} + 10?", "answer": f"Add them.\n#### {n + 10}"} for n in (1, 2, 3)],
    "names": [
        {"question": "Big Apple?", "aliases": ["New York", "NYC"]},
        {"question": "Eternal City?", "aliases": ["Rome"]},
    ],
    "capitals": [
        {"question": f"Capital of {land}?", "choices": list(CAPITALS.values()), "answer": at}
        for at, land in enumerate(CAPITALS)
    ],
}
FIRST = {"function": "take_first"}
SUMS = {
    "doc_to_target": "{{answer}}",
    "metric_list": [{"metric": "exact_match", "regexes_to_ignore": ["(?s).*#### "]}],
    "filter_list": [
        {"name": name, "filter": [{"function": "regex", "regex_pattern": pattern}, FIRST]}
        for name, pattern in (("strict", r"#### (\d+)"), ("flexible", r"(\d+)"))
    ],
}
LISTED = " {{question}}{% for c in choices %}\n{{'ABCD'[loop.index0]}}. {{c}}{% endfor %}"
LETTER = {"doc_to_target": "{{'ABCD'[answer]}}"}
SAMPLING = {"until": ["\n\n"], "do_sample": True, "temperature": 0.9, "max_gen_toks": 50}
TASKS = {
    "sums": SUMS,
    "sums_sampled": SUMS
    | {"doc_to_text": "Try {{question}}", "repeats": 3, "generation_kwargs": SAMPLING},
    "names": {"doc_to_target": "{{aliases}}"},
    "capitals_plain": LETTER | {"doc_to_text": "Pick." + LISTED},
    "capitals_hurried": LETTER | {"doc_to_text": "Hurry." + LISTED},
    "capitals_likelihood": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    },
}
asked = Counter()


def script(prompt):
    asked[prompt] += 1
    if found := re.search(r"(\d) \+ 10", prompt):
        number = int(found[1])
        if "Try" in prompt:
            return f"#### {99 if (number, asked[prompt]) == (2, 2) else number + 10}"
        return ["#### 11", "The answer is 12.", "#### 99"][number - 1]
    if found := re.search(r"of (\w+)", prompt):
        believed = CAPITALS | {"Egypt": "Rome"} | ({"Peru": "Oslo"} if "Hurry" in prompt else {})
        return re.search(rf"(\w)\. {believed[found[1]]}", prompt)[1]
    return "NYC" if "Apple" in prompt else "Paris"


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        message = {"content": script(request["messages"][-1]["content"])}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"index": 0, "message": message}]}).encode())


Path("tasks").mkdir()
for name, documents in DOCUMENTS.items():
    Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, documents)))
for name, task in TASKS.items():
    files = {"data_files": {"test": f"{name.partition('_')[0]}.jsonl"}}
    shared = {"task": name, "dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
    shared |= {"output_type": "generate_until", "doc_to_text": "{{question}}"}
    shared |= {"metric_list": [{"metric": "exact_match"}]}
    Path("tasks", f"{name}.yaml").write_text(json.dumps(shared | task))

server = HTTPServer(("127.0.0.1", 0), Handler)
threading.Thread(target=server.serve_forever, daemon=True).start()
address = f"base_url=http://127.0.0.1:{server.server_port}/v1/chat/completions"
chat = ["local-chat-completions", "--model_args", f"model=first,{address}", "--apply_chat_template"]
for model, tasks in ((chat, list(TASKS)[:-1]), (["dummy"], list(TASKS)[-1:])):
    command = [sys.executable, "-m", "lm_eval", "--model", *model, "--tasks", ",".join(tasks)]
    command += ["--include_path", "tasks", "--log_samples", "--output_path", "lm_eval"]
    subprocess.run(command, check=True)

for file in Path("lm_eval").rglob("results_*.json"):
    record = json.loads(file.read_text())
    record["pretty_env_info"] = ""
    for config in record["configs"].values():
        config["metadata"].pop("config_source", None)
    file.write_text(json.dumps(record) + "\n")
