"""Comparing an evaluation with the curves that MIB's code computed."""

import pytest


def assert_curve(result, name, wanted, metric_tolerance):
    curve, ends = result.details["curves"][name], result.details["metric"]
    assert ends["full"]["value"] == pytest.approx(wanted["baseline"], abs=metric_tolerance)
    assert ends["empty"]["value"] == pytest.approx(wanted["corrupted"], abs=metric_tolerance)
    assert curve["metric"] == pytest.approx(wanted["circuit_metric"], abs=metric_tolerance)
    assert curve["faithfulness"] == pytest.approx(wanted["faithfulnesses"], abs=1e-3)
    assert curve["average"] == pytest.approx(wanted["average"], abs=1e-3)
    area = wanted["area_under" if name == "cpr" else "area_from_1"]
    assert result.scores[name].value == pytest.approx(area, abs=1e-3)
