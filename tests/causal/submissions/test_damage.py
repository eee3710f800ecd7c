"""Whatever is done to a submission, it is sound or it gets a message."""

import json
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from steelyard import SteelyardError, causal
from tests.support import featurizers as f
from tests.support.damage import NAMES, quickly, spoil

pytestmark = pytest.mark.filterwarnings("ignore::steelyard.core.errors.SteelyardWarning")


@pytest.fixture(scope="module", params=["mib", "ours"])
def sound(request, llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sound")
    if request.param == "mib":
        return f.write_ioi(folder)
    weights = torch.ones(24, 5), torch.ones(5), torch.ones(5, 24), torch.ones(24), torch.zeros(5)
    claims = [
        causal.Intervention(causal.Site(0, "last_token"), causal.Subspace(f.rotation(24, 4))),
        causal.Intervention(
            causal.Site(1, "last_token"), causal.SparseAutoencoder(*weights, 2), [1]
        ),
    ]
    causal.save_cell(
        folder, task="ravel", variable="Country", method="das", model=llama, interventions=claims
    )
    return folder


def verdict(folder):
    result = causal.verify_submission(folder, progress=False)
    details = causal.view(result) and result.details
    assert details["problems"] or details["submission"]["cells"]
    assert all(str(value).isprintable() for item in details["problems"] for value in item.values())
    return details


@quickly
@given(data=st.data())
def test_a_damaged_file_is_listed_and_never_raised(sound, data):
    with TemporaryDirectory() as scratch:
        folder = shutil.copytree(sound, Path(scratch, "mine"))
        spoil(data, data.draw(st.sampled_from(sorted(filter(Path.is_file, folder.rglob("*"))))))
        details = verdict(folder)
    if details["valid"]:
        assert len(details["submission"]["cells"]) == 1


@quickly
@given(data=st.data(), text=NAMES)
def test_a_renamed_file_or_folder_never_drops_a_site_silently(sound, data, text):
    (whole,) = verdict(sound)["submission"]["cells"]
    with TemporaryDirectory() as scratch:
        folder = shutil.copytree(sound, Path(scratch, "mine"))
        path = data.draw(st.sampled_from(sorted(folder.rglob("*"))))
        at = data.draw(st.integers(0, len(path.name)))
        path.rename(path.with_name(path.name[:at] + text + path.name[at + 1 :]))
        try:
            details = verdict(folder)
        except SteelyardError as error:
            assert "not plain text" in str(error)  # noqa: PT017
            return
    if details["valid"]:
        assert [cell["sites"] for cell in details["submission"]["cells"]] == [whole["sites"]]


def many_manifests(cell, site):
    for number in range(4):
        other = shutil.copytree(cell, cell.with_name(f"copy{number}"))
        with (other / "cell.json").open("a") as file:
            file.truncate(file.tell() - 2)
            file.write(f', "notes": {json.dumps([[]] * 99_000)}}}')


def many_layers(cell, site):
    empty = {"up": (2000, 24, 0), "bias": (2000, 0), "down": (2000, 0, 24)}
    tensors = {name: torch.zeros(shape) for name, shape in empty.items()}
    safetensors.torch.save_file(tensors | {"rotation": f.rotation(24, 4).contiguous()}, site)
    manifest = cell / "cell.json"
    manifest.write_text(manifest.read_text().replace('"subspace"', '"coupling"'))


@pytest.mark.parametrize(
    ("spoilt", "message"),
    [
        (lambda cell, site: (cell / "cell.json").write_text(str([{}] * 100_001)), "can need"),
        (lambda cell, site: site.write_bytes(bytes(3 * 2**20)), "limit of 2 MB"),
        (lambda cell, site: site.write_bytes((2**20 + 1).to_bytes(2**20 + 99, "little")), "header"),
        (many_manifests, "too many sites and indices"),
        (many_layers, "1,000 layers"),
    ],
)
def test_what_no_cell_can_need_is_refused_unread(llama, tmp_path, spoilt, message):
    claim = causal.Intervention(causal.Site(0, "last_token"), causal.Subspace(f.rotation(24, 4)))
    cell = causal.save_cell(
        tmp_path, task="ravel", variable="Country", method="das", model=llama, interventions=[claim]
    )
    spoilt(cell, next(cell.glob("*.safetensors")))
    assert message in verdict(tmp_path)["problems"][0]["found"]
