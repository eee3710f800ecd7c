import json
import pickle

import pytest
import safetensors.torch
import torch

from steelyard import SteelyardError
from steelyard.circuits import Graph, discover, train_ablation
from tests.support import definitions, reference, tiny


@torch.no_grad()
def cross_entropy(model, pairs, vectors, span):
    """Of every next token, with one sublayer's outputs replaced, by the slow reference."""
    names, constants = Graph.of(model).sources[span], definitions.head_constants(model.module)
    stand_ins = {n: v + constants.get(n, 0) for n, v in zip(names, vectors[span], strict=True)}

    def see(source, receiver, output):
        return stand_ins[source].expand_as(output) if source in names else output

    losses = [
        -reference.run(model.module, pair.clean[:i], see)[1].log_softmax(-1)[pair.clean[i]]
        for pair in pairs
        for i in range(1, len(pair.clean))
    ]
    return torch.stack(losses).mean().item()


@pytest.mark.parametrize("model", ["gpt2", "gemma2"], indirect=True)
def test_training_lowers_each_sublayers_loss_to_what_it_reports(model):
    pairs, spans = tiny.pairs()[2:4], Graph.of(model).sublayers
    trained = train_ablation(model, pairs, steps=15)
    losses = trained.training.details["losses"]
    assert [loss["sublayer"] for loss in losses] == ["input", "a0", "m0", "a1", "m1", "a2", "m2"]
    assert all(loss["optimal"] < loss["mean"] for loss in losses)
    for index in (0, 3, 6):
        wanted = cross_entropy(model, pairs, trained.vectors, spans[index])
        assert losses[index]["optimal"] == pytest.approx(wanted, abs=1e-4)


def test_training_starts_from_the_means(llama):
    pairs = tiny.pairs()
    vectors = train_ablation(llama, pairs, steps=1).vectors  # one step moves each by 0.001
    mean = discover(llama, pairs, "eap", ablation="mean").scores
    near = discover(llama, pairs, "eap", ablation="optimal", ablation_file=vectors).scores
    assert 0 < (near - mean).norm() < 0.01 * mean.norm()


class TestFiles:
    @pytest.fixture(autouse=True)
    def train(self, cli, llama, pairs_file, tmp_path):
        self.inputs = ["--model", llama.name, "--task", "custom", "--data", pairs_file]
        self.path, self.model = tmp_path / "optimal.safetensors", llama
        code, *_ = cli("circuits", "train-ablation", *self.inputs, "--steps", 1, "--out", self.path)
        assert code == 0
        self.tensors = safetensors.torch.load_file(self.path)

    def scores(self, vectors):
        return discover(self.model, tiny.pairs(), "eap", ablation="optimal", ablation_file=vectors)

    def test_ours_and_mibs_pickle_hold_the_same(self, tmp_path):
        assert self.tensors["blocks.2.attn.hook_result"].shape == (4, 24)
        (tmp_path / "optimal.pkl").write_bytes(pickle.dumps(self.tensors))
        trained = train_ablation(self.model, tiny.task(self.model), steps=1).vectors
        found = [self.scores(v).scores for v in (trained, self.path, tmp_path / "optimal.pkl")]
        assert all(torch.equal(scores, found[0]) for scores in found[1:])

    def test_discovery_and_evaluation_choose_their_ablations_apart(self, cli, tmp_path):
        optimal, out = ["--ablation", "optimal", "--ablation-file", self.path], tmp_path / "c.pt"
        cli("circuits", "discover", *self.inputs, *optimal, "--method", "eap", "--out", out)
        results = [
            json.loads(cli("circuits", "evaluate", out, *self.inputs, *flags, "--json")[1])
            for flags in ([], optimal)
        ]
        assert [r["provenance"]["settings"]["ablation"] for r in results] == ["patching", "optimal"]
        assert results[0]["scores"] != results[1]["scores"]

    @pytest.mark.parametrize(
        ("changes", "message"),
        [
            ({"hook_embed": None}, "no tensor for hook_embed"),
            (
                {"blocks.1.attn.hook_result": torch.zeros(1, 24)},
                r"shape \[1, 24\].*needs \[4, 24\]",
            ),
            ({"blocks.3.hook_mlp_out": torch.zeros(1, 24)}, "more than 3 layers"),
            ({"hook_embed": torch.full((1, 24), torch.nan)}, "NaN"),
        ],
    )
    def test_one_for_another_model_is_refused(self, changes, message):
        tensors = {k: v for k, v in (self.tensors | changes).items() if v is not None}
        safetensors.torch.save_file(tensors, self.path.with_name("other.safetensors"))
        with pytest.raises(SteelyardError, match=message):
            self.scores(self.path.with_name("other.safetensors"))

    def test_a_truncated_one_is_refused(self):
        self.path.with_name("cut").write_bytes(self.path.read_bytes()[:-9])
        with pytest.raises(SteelyardError, match="is damaged"):
            self.scores(self.path.with_name("cut"))
