"""The text of the board's About page."""

from steelyard.core.board import About
from steelyard.tasks.mib import CITATION

ABOUT = About(
    question="Where does the model hold a variable?",
    method="""\
This is the causal variable track of MIB, the Mechanistic Interpretability Benchmark. A causal \
model says how a task could be solved, and names its variables. A method picks features of the \
language model's activations that are meant to hold one of them. The features are swapped in from \
a second prompt, and the model should then answer as the causal model does when that variable is \
swapped. The share of pairs where it does is the interchange intervention accuracy (IIA).

A site's score is the mean over the counterfactual sets, and a layer's is that of its best token \
position. The first view scores a site that was selected on other rows than those that it is \
scored on. The averaged view takes the mean over layers, and admits only cells that cover every \
layer. The best-layer view takes the highest, which is biased upward and favours many sites.

IOI is scored on attention heads, by the mean squared error (MSE) of the logit difference. Lower \
is better there, so it stands apart from a row's average.

Intervals are 95% bootstrap intervals over the rows of the data.""",
    submitting="""\
Send a folder, an archive of one, or a folder in a public model repository on the Hugging Face \
hub. `steelyard causal train --out FOLDER` writes one, a cell at a time. MIB's layout is read too, \
with a folder such as ioi_task_GPT2LMHeadModel_output_token for each cell. A submission has one \
method for each cell.

Python featurizers and token positions are accepted only where the operator allows them, and then \
run in a sandbox.

`steelyard causal verify FOLDER --cells CELLS` is the check that this server makes, and \
`steelyard causal evaluate FOLDER --data starter` is a dry run on public data.""",
    citation=CITATION,
)
