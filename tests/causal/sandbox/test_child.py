"""MIB's files hold a module's tensors and not its arguments, which must be found again."""

from types import ModuleType

import pytest
import torch
from torch import nn

from steelyard.causal.sandbox import stubs
from steelyard.causal.sandbox.child import rebuild

WIDTH = 12


class Encode(nn.Module):
    def __init__(self, size, hidden, depth=1):
        super().__init__()
        inner = (nn.Linear(hidden, hidden) for _ in range(depth))
        self.net = nn.Sequential(nn.Linear(size, hidden), *inner, nn.Dropout(0.5))

    def forward(self, x):
        return self.net(x), x


class Project(nn.Module):
    def __init__(self, basis, gain=1.0):
        super().__init__()
        self.register_buffer("basis", basis)
        self.gain = gain

    def forward(self, x):
        return self.gain * x @ self.basis, x


class Split(nn.Module):
    def __init__(self, cut):
        super().__init__()
        self.cut = cut

    def forward(self, x):
        return x[:, : self.cut], x


class Undo(nn.Module):
    def forward(self, features, error):
        return error


class Tripled(stubs.Featurizer):
    def __init__(self, basis):
        super().__init__(Project(basis, gain=3.0), Undo())


class SelfLoading(stubs.Featurizer):
    def __init__(self, cut):
        super().__init__(Split(cut), Undo())

    @classmethod
    def load_modules(cls, path):
        return cls(5)


def rebuilt(made, tmp_path, *members):
    script = ModuleType("script")
    vars(script).update({member.__name__: member for member in (*members, Undo)})
    made.save_modules(str(tmp_path / "site"))
    return rebuild(script, str(tmp_path / "site"), WIDTH)


@pytest.mark.parametrize(
    ("make", "members"),
    [
        (lambda: stubs.Featurizer(Encode(WIDTH, 7, depth=2).eval(), Undo()), [Encode]),
        (lambda: stubs.Featurizer(Project(torch.randn(WIDTH, 3)), Undo()), [Project]),
        (lambda: Tripled(torch.randn(WIDTH, 3)), [Tripled, Project]),
        (lambda: SelfLoading(5), [SelfLoading, Split]),
    ],
    ids=["sizes", "a tensor", "the subclass's settings", "its own loader"],
)
def test_the_rebuilt_featurizer_is_the_saved_one(make, members, tmp_path):
    made, x = make(), torch.randn(4, WIDTH)
    assert torch.equal(rebuilt(made, tmp_path, *members).featurize(x)[0], made.featurize(x)[0])


def test_an_argument_that_the_files_do_not_tell_is_not_guessed(tmp_path):
    with pytest.raises(TypeError, match="does not tell the argument 'cut' of Split"):
        rebuilt(stubs.Featurizer(Split(5), Undo()), tmp_path, Split)


def test_the_stand_in_subspace_saves_and_loads(tmp_path):
    made, x = stubs.SubspaceFeaturizer(shape=(WIDTH, 3)), torch.randn(4, WIDTH)
    made.save_modules(str(tmp_path / "site"))
    features, error = stubs.Featurizer.load_modules(str(tmp_path / "site")).featurize(x)
    torch.testing.assert_close(features, made.featurize(x)[0])
    torch.testing.assert_close(made.inverse_featurize(features, error), x)
