"""Does a model keep its answer when a question is reworded, reordered or sampled again?"""

from pathlib import Path

from steelyard import robustness

questions = Path("questions.csv")
questions.write_text(
    "question,A,B,C,answer\n"
    "Which city is in Norway?,Oslo,Rome,Lima,A\n"
    "Which is a fruit?,Oak,Iron,Pear,C\n"
)
result = robustness.run(
    "HuggingFaceTB/SmolLM2-135M-Instruct", questions, out="reworded", max_new_tokens=12
)

for name, score in result.scores.items():
    print(f"{name}: {score.value:.2f} [{score.low:.2f}, {score.high:.2f}]")
