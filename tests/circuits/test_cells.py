import pytest

from steelyard import SteelyardError
from steelyard.circuits import Graph
from steelyard.circuits.cells import SHAPES, TRACK, Cell, read_cell, read_models, split_names


def test_the_track_has_the_published_cells_and_edge_counts():
    cells = [Cell(task, model) for task, models in TRACK.items() for model in models]
    assert sum(cell.on_leaderboard for cell in cells) == 12
    assert all(read_cell(cell.folder) == cell and cell.folder.count("_") == 1 for cell in cells)
    edges = [Graph(layers, heads, 1).n_edges for layers, heads, _ in SHAPES.values()]
    assert edges == [32_491, 179_749, 74_218, 1_592_881, 1_108]


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        ("llama3_arc_easy", "arc_easy/llama3"),
        ("arc-challenge-llama3", "arc_challenge/llama3"),
        ("GPT2_IOI_final (2)", "ioi/gpt2"),
        ("eap_mcqa_qwen2_5", "mcqa/qwen2.5"),
        ("mcqa_Qwen2.5-0.5B", "mcqa/qwen2.5"),
        ("arithmetic_subtraction_llama3.1", "arithmetic_subtraction/llama3"),
    ],
)
def test_folder_names(name, cell):
    assert str(read_cell(name)) == cell


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("ioi_mcqa_llama3", "more than one task in the name: ioi, mcqa"),
        ("ioi_gpt2_gemma2", "more than one model"),
        ("arc_llama3", "none of the tasks"),
        ("radioio_gpt2", "none of the tasks"),
        ("ioi_gemma27b", "none of the models"),
    ],
)
def test_names_that_do_not_tell(name, reason):
    with pytest.raises(SteelyardError, match=reason):
        read_cell(name)


def test_models_get_labels(tmp_path):
    odd = tmp_path / "my_model, lr=3"
    odd.mkdir()
    given = ["Qwen/Qwen2.5-0.5B, GPT-2=/copy", "openai-community/gpt2-medium", odd, "../../x=y"]
    assert read_models(given) == {
        "qwen2.5": "Qwen/Qwen2.5-0.5B",
        "gpt2": "/copy",
        "gpt2-medium": "openai-community/gpt2-medium",
        "my-model-lr-3": str(odd),
        "x": "y",
    }
    assert read_cell("ioi_gpt2-medium", ["gpt2-medium"]).model == "gpt2-medium"
    assert split_names(["a,b", "a", "c,"]) == ["a", "b", "c"]
    with pytest.raises(SteelyardError, match="both be called net"):
        read_models("one/net,other/net")
