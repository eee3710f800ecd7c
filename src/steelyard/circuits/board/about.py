"""The text of the board's About page."""

from steelyard.core.board import About
from steelyard.tasks.mib import CITATION

ABOUT = About(
    question="Which edges of the model do the task?",
    method="""\
This is the circuit track of MIB, the Mechanistic Interpretability Benchmark. A method scores \
every edge, node or neuron of a model for a task. The scores are cut at ten sizes, from 0.1% to \
100% of the model, and each cut is run with everything outside it patched from a counterfactual \
prompt. Faithfulness is the share of the model's logit difference that the cut recovers: 0 for the \
empty circuit and 1 for the full model.

CPR is the area under the faithfulness curve when edges are ranked by signed score. It is higher \
for a method that finds what helps the task, and passes 1 when the circuits outdo the model. CMD \
is the area between the curve and 1 when edges are ranked by magnitude. It is lower for a method \
that finds everything that matters, whether it helps or hurts.

InterpBench is a small model that was trained to hold a known circuit. Its AUROC says how well a \
method's ranking recovers the true edges.

Intervals are 95% bootstrap intervals over the prompts.""",
    submitting="""\
Send a folder, an archive of one, or a folder in a public model repository on the Hugging Face \
hub. It holds a folder for each cell, named for the task and the model, as in ioi_gpt2. Each of \
those holds one file of scores, or nine files of membership flags, as .json or .pt. Cells under a \
folder abs-False count for CPR alone, and those under abs-True for CMD alone.

`steelyard circuits run` writes such a folder for each method. `steelyard circuits verify FOLDER \
--cells CELLS` is the check that this server makes, and `steelyard circuits evaluate FOLDER --data \
starter` is a dry run on public data.""",
    citation=CITATION,
)
