"""Tokenizes and labels pairs, and measures patched runs against those labels.

There are two measures, each a score to report and a loss to train on: interchange intervention
accuracy, and IOI's squared error.
"""

import re
from collections import ChainMap, Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from itertools import takewhile
from typing import NamedTuple, Protocol, cast

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from steelyard.causal.data import CausalPair, naming_row
from steelyard.causal.engine import (
    PADDING,
    Branch,
    Branches,
    PatchPair,
    PatchPlan,
    PatchRunner,
    Places,
    Tokens,
)
from steelyard.causal.scoring import LinearModel
from steelyard.causal.sites import ALL, Site
from steelyard.causal.tasks.task import CausalTask, Setting
from steelyard.core.errors import SteelyardError, quote
from steelyard.core.hashing import digest
from steelyard.core.intervals import Floats
from steelyard.models.decoder import Model, end_tokens
from steelyard.models.layers import wide


class LabelTokens(NamedTuple):
    """The tokens that training teaches the model to say."""

    tokens: Tokens
    alternatives: Tokens = ()
    """For a label of one token, the other tokens that are also right."""


@dataclass(frozen=True, eq=False)
class Example:
    """A pair that has been tokenized and labelled."""

    pair: CausalPair
    tokens: PatchPair
    label: Setting
    """The causal model's run on the base, with the variable taken from the source."""
    target: LabelTokens | None = None
    """None stands for the label's text as it is written, which MIB trains on."""

    @property
    def digest(self) -> str:
        """Hash what is asked and what counts as right, which no model or order of rows changes."""
        label = self.label["raw_output"]
        label = sorted(map(str, label)) if isinstance(label, set | frozenset) else str(label)
        return digest([self.pair.set, self.pair.prompts, label], 12)


def text_of(model: Model, tokens: Sequence[int]) -> str:
    """Decode an output into the text that a checker is given."""
    return model.tokenizer.decode(list(tokens), skip_special_tokens=True)


class PairTokenizer:
    """Tokenizes a task's prompts for one model, and finds the named positions in them."""

    def __init__(self, model: Model, task: CausalTask) -> None:
        if model.tokenizer is None:
            raise SteelyardError(f"{model.name} has no tokenizer, which the causal track needs.")
        self._model, self._task = model, task
        self.encode = cache(self._encode)

    def prompt(self, setting: Setting) -> Tokens:
        """Tokenize a prompt, which must leave room for the answer in the model's context."""
        tokens, limit = self.encode(setting["raw_input"]), self._model.network.max_length
        if not 0 < len(tokens) <= limit - self._task.new_tokens + 1:
            raise SteelyardError(
                f"a prompt has {len(tokens):,} tokens, and {self._model.name} takes {limit:,} "
                "with the answer"
            )
        return tokens

    def examples(
        self, pairs: Sequence[CausalPair], variable: str, sites: Collection[Site]
    ) -> list[Example]:
        """Tokenize pairs, and label each with the causal model's interchange of `variable`."""
        made: list[Example] = []
        pad_token = self._model.tokenizer.eos_token_id or 0
        positions = {site.position for site in sites}
        # Another site of a joint patch may change the beginning that the two prompts share.
        whole = len(positions) > 1 and any(site.joint and site.position == ALL for site in sites)
        for pair in pairs:
            with naming_row(pair):
                base, source = self.prompt(pair.base), self.prompt(pair.source)
                places = {
                    name: align_ends(base, source, whole)
                    if name == ALL
                    else self._places(pair, name)
                    for name in positions
                }
                for name in positions - {ALL}:
                    count = len((made[0].tokens.places if made else places)[name].base)
                    if {len(side) for side in places[name]} != {count}:
                        raise SteelyardError(f"the position {name} should always be {count} tokens")
                label = self._task.causal_model.interchange(pair.base, pair.source, variable)
                if label["raw_output"] is None:
                    raise SteelyardError(f"the rows do not give a value for {variable}")
            made.append(Example(pair, PatchPair(base, source, places, pad_token), label))
        return made

    def _encode(self, text: str) -> Tokens:
        """Encode as MIB does: no chat template, and only the tokenizer's own special tokens."""
        return tuple(self._model.tokenizer.encode(text, verbose=False))

    def _places(self, pair: CausalPair, name: str) -> Places:
        def find(side: str, setting: Setting, columns: Setting) -> Tokens:
            length = len(self.prompt(setting))
            known = ChainMap(self._task.causal_model.run(setting), cast(dict[str, object], columns))
            try:
                found = self._task.positions[name](known, self.encode)
            except KeyError as error:
                raise SteelyardError(
                    f"the position {name} looks for {error}, and the {side} has a value only for "
                    f"{', '.join(sorted(known))}"
                ) from error
            inside = all(-length <= index < length for index in found)
            tokens = tuple(int(index) % length for index in found)
            if not inside or not tokens or len(set(tokens)) < len(tokens):
                raise SteelyardError(
                    f"the position {name} gave {quote(found)}, not distinct tokens among {length}"
                )
            return tokens

        return Places(*map(find, ("base", "source"), (pair.base, pair.source), pair.columns))


def align_ends(base: Tokens, source: Tokens, whole: bool = False) -> Places:
    """Match every token of the base with the source's at the same distance from the end.

    Unless `whole`, a shared beginning is left out: its vectors are the same in both prompts.
    """
    first, shift = 0, len(source) - len(base)
    if not shift and not whole:
        first = next((i for i in range(len(base)) if base[i] != source[i]), len(base) - 1)
    indices = range(first, len(base))
    return Places(tuple(indices), tuple(max(index + shift, PADDING) for index in indices))


_LEAD = re.compile(r"""([\s"'`*(\[{“‘«„]*)(.*)""", re.DOTALL)  # noqa: RUF001
"""Splits an answer into the spaces and quotation marks that lead it, and its words."""
_OPEN_ENDING = re.compile(r"""(?:[\s(\[{<“‘«„「『（/-]|[\s:=,(\[{]["'`*]{1,3})\Z""")  # noqa: RUF001
"""A prompt with such an ending is followed by a word with no space before it."""
_WORD_GOES_ON = re.compile(r"\w[\w-]")
_ANCHOR = "\n"
"""Text is encoded and decoded after this, since some tokenizers add a space to a first word."""


class Labeller:
    """Finds the tokens to teach for a label: the model's way of saying it after that prompt.

    A causal model's `raw_output` is only what the checker is given. It may be a class, a list of
    alternatives, or a word with a leading space, which cannot follow an opening quotation mark.
    `outputs` holds what the unpatched model says to each prompt that has an answer.
    """

    def __init__(self, model: Model, task: CausalTask, outputs: Mapping[Tokens, Tokens]) -> None:
        self._model, self._task, self._outputs = model, task, outputs
        self._anchor = model.encode(_ANCHOR)
        self._wordings: dict[str, Counter[str]] = defaultdict(Counter)
        """For each label, how often the model words it in each way when it is the answer."""
        self._accepted, self._target = cache(self._shortest_accepted), cache(self._find_target)
        self._single_tokens = cache(self._search_vocabulary)

    def labelled(self, examples: Sequence[Example]) -> list[Example]:
        """Keep the examples that have a label, and give each its target tokens."""
        bases = []
        for example in examples:
            with naming_row(example.pair):
                bases.append(self._note_answer(example.pair.base, example.tokens.base))
                self._note_answer(example.pair.source, example.tokens.source)
        found = []
        for example, (output, words) in zip(examples, bases, strict=True):
            if label := str(example.label["raw_output"]):
                lead = _lead(example.pair.base["raw_input"], output, bool(words), label)
                with naming_row(example.pair):
                    found.append(replace(example, target=self._target(label, lead, words)))
        return found

    def _note_answer(self, setting: Setting, prompt: Tokens) -> tuple[str, str]:
        """Return the model's output and, if it is right, the words that answer the prompt."""
        answer = str(self._task.causal_model.run(setting)["raw_output"])
        if not answer:
            return "", ""
        output = self._outputs[prompt]
        lead, words = _split(self._text(self._accepted(output, answer)))
        bare = _split(answer)[1]
        if words.startswith(bare) and self._accepted(self._tokens(lead + bare), answer):
            words = bare  # in a script without spaces, nothing else shows where the answer ends
        if words:
            self._wordings[answer][words] += 1
        return self._text(output), words

    def _find_target(self, label: str, lead: str, base_words: str) -> LabelTokens:
        def accepted(texts: Sequence[str]) -> list[Tokens]:
            found = (self._accepted(self._tokens(text), label) for text in texts)
            return list(dict.fromkeys(filter(None, found)))

        bare, wordings = _split(label)[1], self._wordings[label]
        observed = sorted(wordings, key=lambda w: (w != base_words, w != bare, -wordings[w], w))
        forms = (
            accepted([lead + words for words in observed])
            or accepted([lead + bare, lead + label.strip(), label, f" {bare}", bare])[:1]
            or self._single_tokens(label)
        )
        if not forms:
            raise SteelyardError(
                f"there is nothing to train on for the label {quote(label)}: the task's checker "
                "accepts neither its text, nor what the model says where it is the answer, nor any "
                "single token. Make raw_output a continuation that the checker accepts"
            )
        first, *others = (form[: self._task.new_tokens] for form in forms)
        if len(first) > 1:
            return LabelTokens(first)
        return LabelTokens(first, tuple({form[0] for form in others if len(form) == 1} - {*first}))

    def _shortest_accepted(self, tokens: Tokens, label: str) -> Tokens:
        """Find the fewest whole words at the start of `tokens` that pass the checker, if any do."""
        whole = text_of(self._model, tokens)
        for end in range(1, len(tokens) + 1):
            text = text_of(self._model, tokens[:end])
            is_cut = _WORD_GOES_ON.match(whole, len(text) - 1) or not whole.startswith(text)
            if text.strip() and not is_cut and self._passes(text, label):
                return tokens[:end]
        return ()

    def _search_vocabulary(self, label: str) -> list[Tokens]:
        texts = enumerate(self._vocabulary)
        return [(token,) for token, text in texts if text.strip() and self._passes(text, label)]

    @cached_property
    def _vocabulary(self) -> list[str]:
        size = min(len(self._model.tokenizer), self._model.network.vocabulary)
        tokens = [[token] for token in range(size)]
        return self._model.tokenizer.batch_decode(tokens, skip_special_tokens=True)

    def _passes(self, text: str, label: str) -> bool:
        # A user's checker may expect whole outputs of one form, and fail on anything else.
        with suppress(LookupError, ValueError, AttributeError):
            return self._task.checker(text, label)
        return False

    def _tokens(self, text: str) -> Tokens:
        joined, skipped = self._model.encode(_ANCHOR + text), len(self._anchor)
        is_apart = joined[:skipped] == self._anchor
        return tuple(joined[skipped:] if is_apart else self._model.encode(text))

    def _text(self, tokens: Tokens) -> str:
        anchor = text_of(self._model, self._anchor)
        if self._anchor and not anchor:  # an unknown token, which may also end a text
            return text_of(self._model, tokens)
        return text_of(self._model, [*self._anchor, *tokens]).removeprefix(anchor)


def _lead(prompt: str, output: str, is_right: bool, label: str) -> str:
    """Find the spacing between a prompt and its answer. A right output shows it."""
    if is_right:
        return _split(output)[0]
    if _OPEN_ENDING.search(prompt[-4:]):
        return ""
    return " " if " " in (output[:1], label[:1]) else ""


def _split(text: str) -> tuple[str, str]:
    lead, words = _LEAD.findall(text)[0]
    return lead, words


class Objective(Protocol):
    """Scores patched runs, and gives the loss that training lowers."""

    def scores(
        self, description: str, examples: Sequence[Example], branches: Sequence[Branch]
    ) -> Floats:
        """Score every example under every branch: [examples, branches]."""

    def target(self, example: Example) -> Sequence[float]:
        """List the numbers that the loss depends on besides the prompts, for a checkpoint's key."""

    def for_training(self, example: Example) -> tuple[PatchPair, int]:
        """Return the tokens to run, and the number of terms that they add to the loss."""

    def loss(self, branches: Branches, examples: Sequence[Example]) -> Tensor:
        """Sum the terms of the examples: [branches]."""


def generate_tokens(
    runner: PatchRunner, description: str, pairs: Sequence[PatchPair], plan: PatchPlan
) -> list[list[Tokens]]:
    """Continue each pair greedily under each branch, up to an end-of-text token."""

    def read(branches: Branches, indices: list[int]) -> Tensor:
        tokens, logits = branches.generate()
        return tokens.where(logits.isfinite(), -1).int()

    tokens = runner.patch(description, plan, pairs, read)
    _require_finite(runner, plan, (tokens >= 0).all(2))
    stops = end_tokens(runner.model.module, runner.model.tokenizer)

    @cache
    def said(output: Tokens) -> Tokens:
        return tuple(takewhile(lambda token: token not in stops, output))

    return [[said(tuple(output)) for output in outputs.tolist()] for outputs in tokens]


@dataclass(frozen=True)
class InterchangeAccuracy:
    """Scores whether the output gives the label, and trains by cross-entropy on its tokens."""

    runner: PatchRunner
    task: CausalTask

    def scores(
        self, description: str, examples: Sequence[Example], branches: Sequence[Branch]
    ) -> Floats:
        plan = PatchPlan(branches, self.runner.network.n_layers, self.task.new_tokens)
        outputs = generate_tokens(self.runner, description, [e.tokens for e in examples], plan)
        text, passes = cache(partial(text_of, self.runner.model)), cache(self.task.checker)
        labels = [str(example.label["raw_output"]) for example in examples]
        verdicts = [
            [not label or passes(text(output), label) for output in by_branch]
            for by_branch, label in zip(outputs, labels, strict=True)
        ]
        return np.array(verdicts, dtype=np.float64)

    def target(self, example: Example) -> list[int]:
        return [token for tokens in self._target(example) for token in tokens]

    def for_training(self, example: Example) -> tuple[PatchPair, int]:
        label = self._target(example).tokens
        return replace(example.tokens, base=(*example.tokens.base, *label[:-1])), len(label)

    def loss(self, branches: Branches, examples: Sequence[Example]) -> Tensor:
        """A term is the negative log of the summed probability of the tokens that are right."""
        targets = list(map(self._target, examples))
        counts = [len(target.tokens) for target in targets]
        logits = branches.logits(counts)  # [tokens, branches, vocabulary]
        log_probs = logits.to(wide(logits.dtype)).log_softmax(-1)
        right = [torch.tensor([t, *others]) for tokens, others in targets for t in tokens]
        wanted = pad_sequence(right, batch_first=True, padding_value=-1).to(logits.device)
        wanted = wanted[:, None].expand(-1, logits.shape[1], -1)  # [tokens, branches, choices]
        terms = log_probs.gather(-1, wanted.clamp(min=0)).masked_fill(wanted < 0, -torch.inf)
        return -terms.logsumexp(-1).sum(0)

    def _target(self, example: Example) -> LabelTokens:
        if example.target is not None:
            return example.target
        written = self.runner.model.encode(str(example.label["raw_output"]))
        return LabelTokens(tuple(written[: self.task.new_tokens]))


@dataclass(frozen=True)
class LogitDifference:
    """Measures the logit of the base's answer less that of its rival, each by its first token."""

    runner: PatchRunner
    task: CausalTask

    def tokens(self, example: Example) -> list[int]:
        """Return the first tokens of the base's answer and of its rival."""
        assert self.task.rivals is not None
        rivals = self.task.rivals(self.task.causal_model.run(example.pair.base))
        return [self.runner.model.encode(text)[0] for text in rivals]

    def of(self, branches: Branches, examples: Sequence[Example]) -> Tensor:
        """Compute the differences of one batch: [examples, branches]."""
        tokens = torch.tensor(list(map(self.tokens, examples)), device=self.runner.network.device)
        logits = branches.logits_of(tokens)
        return logits[..., 0] - logits[..., 1]

    def observe(
        self, description: str, examples: Sequence[Example], branches: Sequence[Branch]
    ) -> Floats:
        """Compute the differences of all examples, batch by batch: [examples, branches]."""
        plan = PatchPlan(branches, self.runner.network.n_layers)
        values = self.runner.patch(
            description,
            plan,
            [example.tokens for example in examples],
            lambda run, indices: self.of(run, [examples[index] for index in indices]),
            key=list(map(self.tokens, examples)),
        )
        _require_finite(self.runner, plan, np.isfinite(values))
        return values.astype(np.float64)


@dataclass(frozen=True)
class SquaredError:
    """Scores the logit difference by its squared error from the linear model's prediction."""

    difference: LogitDifference
    linear_model: LinearModel

    def scores(
        self, description: str, examples: Sequence[Example], branches: Sequence[Branch]
    ) -> Floats:
        wanted = np.array([self.linear_model(example.label) for example in examples])
        return (self.difference.observe(description, examples, branches) - wanted[:, None]) ** 2

    def target(self, example: Example) -> list[float]:
        # Rounded, since a refit on another batching differs in its last digits.
        return [*self.difference.tokens(example), round(self.linear_model(example.label), 3)]

    def for_training(self, example: Example) -> tuple[PatchPair, int]:
        return example.tokens, 1

    def loss(self, branches: Branches, examples: Sequence[Example]) -> Tensor:
        observed = self.difference.of(branches, examples)
        wanted = observed.new_tensor([self.linear_model(example.label) for example in examples])
        return (observed - wanted[:, None]).square().sum(0)


def _require_finite(runner: PatchRunner, plan: PatchPlan, finite: ArrayLike) -> None:
    """Name the first branch that is not finite in `finite` [pairs, branches]."""
    for branch, by_pair in zip(plan.branches, np.transpose(finite), strict=True):
        if not by_pair.all():
            patch = f" with a patch at {next(iter(branch))}" if branch else ""
            raise SteelyardError(
                f"The logits of {runner.model.name} are not finite{patch}, in "
                f"{runner.model.dtype_name}. Check the featurizer, or try a wider --dtype."
            )
