"""The kernels' library is found by its sources, and the package does without it."""

import pytest

from steelyard.models.kernels import building


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setattr(building, "FOLDER", tmp_path)
    (tmp_path / "kernel.c").write_bytes(b"int one;\nint two;\n")
    return tmp_path / "kernel.c"


def test_a_librarys_name_follows_its_code_alone(source):
    first = building.library_path("AVX2")
    source.write_bytes(b"int one;\r\nint two;\r\n")
    source.with_name(".#kernel.c").symlink_to("an editor's lock")
    assert building.library_path("AVX2") == first
    source.write_bytes(b"int one;\n")
    assert building.library_path("AVX2") != first


@pytest.mark.parametrize("compiler", ["false", "./missing"])
def test_without_a_working_compiler_nothing_is_built(source, monkeypatch, compiler):
    monkeypatch.setenv("CC", compiler)
    assert building.build() == []
    assert list(source.parent.iterdir()) == [source]
