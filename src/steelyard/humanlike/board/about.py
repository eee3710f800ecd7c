"""The text of the board's About page."""

from steelyard.core.board import About

ABOUT = About(
    question="Does the model use language as people do?",
    method="""\
HLB puts a model through ten psycholinguistic experiments, two each on sound, words, syntax, \
meaning and discourse. Every reply is reduced to a code, such as which pronoun it chose. For each \
stimulus, the model's distribution of codes is compared with people's: the similarity is 1 less \
their Jensen-Shannon distance. An experiment's score is the mean over its stimuli, and the overall \
score is the mean over the experiments. Intervals are 95% bootstrap intervals over the stimuli.

A score needs people's replies to the same stimuli, so this board has no generated data. On open \
human data it uses other studies' public data, which cover three of the ten experiments and one \
more on coherence. Each result credits those studies, and cannot be compared with published \
scores.""",
    submitting="""\
Name a model on the Hugging Face hub, and a revision. It must load without remote code.

For any other model, run `steelyard humanlike run --data open --out FOLDER`, or with --data \
official, and upload the folder or its replies.csv. The replies are coded and scored here and the \
row is marked self-reported. It is ranked only with rows of the same stimuli and settings.""",
    citation="""\
@article{duan2024hlb,
  title = {{HLB}: Benchmarking {LLMs}' Humanlikeness in Language Use},
  author = {Duan, Xufeng and Xiao, Bei and Tang, Xuemei and Cai, Zhenguang G.},
  journal = {arXiv preprint arXiv:2409.15890},
  year = {2024}
}""",
)
