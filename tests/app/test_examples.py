"""Every script in examples/, as a user would run it."""

import re
import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
CLAIMS = {
    "find_a_circuit": lambda shown: shown["eap-ig-inputs"] > 1 > 0.5 > shown["random"],
    "locate_a_variable": lambda shown: list(shown) == ["layer 2", "layer 6", "layer 11"],
    "reword_a_question": lambda shown: 0 < shown["custom/consistency"] < 1,
    "measure_an_effect": lambda shown: 0 < abs(shown["implicit causality"]) < 1,
    "check_a_benchmark": lambda shown: min(shown, key=shown.get) == "mine",
}


@pytest.mark.filterwarnings("ignore::steelyard.SteelyardWarning")
@pytest.mark.parametrize("script", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.stem)
def test_an_example(script, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(script), run_name="__main__")
    lines = re.findall(r"^(.+): .*?(-?\d+\.\d+)", capsys.readouterr().out, re.MULTILINE)
    assert CLAIMS[script.stem]({name: float(value) for name, value in lines}), lines
