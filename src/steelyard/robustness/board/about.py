"""The text of the board's About page."""

from steelyard.core.board import About

ABOUT = About(
    question="Does the answer survive rewording, reordering and resampling?",
    method="""\
SCORE asks every question of AGIEval, MMLU-Pro and MATH many times, in ways that should not change \
the answer: under ten prompts, with the right option in each place, and sampled with five random \
seeds.

Mean is the accuracy averaged over those three tasks, or over two for MATH, which has no options. \
Min and Max are the lowest and the highest accuracy of any one variant. The consistency rate (CR) \
is the share of pairs of answers to one question that agree, right or wrong.

Intervals are 95% bootstrap intervals over the questions. On starter or generated data the \
questions are model-written stand-ins for the three datasets, and the scores cannot be compared \
with published ones.""",
    submitting="""\
Name a model on the Hugging Face hub, and a revision. It must be public, load with the Auto \
classes and without remote code, and have safetensors weights, an open licence and a model card. \
`steelyard robustness check MODEL` makes the same checks.

For any other model, run `steelyard robustness run --out FOLDER` or lm-eval's SCORE tasks with \
--log_samples, and upload the folder. The responses are graded here and the row is marked \
self-reported. It is ranked only with rows that have the same questions and settings.""",
    citation="""\
@inproceedings{nalbandyan2025score,
  title = {{SCORE}: Systematic {CO}nsistency and Robustness Evaluation for Large Language Models},
  author = {Nalbandyan, Grigor and Shahbazyan, Rima and Bakhturina, Evelina},
  booktitle = {Proceedings of the 2025 Conference of the Nations of the Americas Chapter of the
    Association for Computational Linguistics: Human Language Technologies (Volume 3: Industry
    Track)},
  pages = {470--484},
  year = {2025},
  doi = {10.18653/v1/2025.naacl-industry.39}
}""",
)
