"""Making a model or a back end from options."""

import pytest

from steelyard import SteelyardError, load_model
from steelyard.core.executor import LocalExecutor
from steelyard.models import ModelSpec
from steelyard.models.generation import LocalModel, ProbabilityBackend, Request, generate
from steelyard.models.generation.running import backend_from
from steelyard.models.loading import model_from
from steelyard.models.options import GenerationOptions, ModelOptions
from tests.support import talkers
from tests.support.endpoint import serve_chat


def backend(model, executor=None, **options):
    return backend_from(GenerationOptions(model=model, **options), executor)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return talkers.save("gpt2", tmp_path_factory.mktemp("talker"))


def test_a_name_gives_a_spec_and_a_loaded_model_passes_through(llama):
    spec = model_from(ModelOptions(model="llama3", dtype="bf16"), "causal")
    assert spec == ModelSpec("meta-llama/Llama-3.1-8B-Instruct", None, "auto", "bf16", "causal")
    assert model_from(ModelOptions(model=llama)) is llama
    with pytest.raises(SteelyardError, match="dtype is only for a model that is given by name"):
        model_from(ModelOptions(model=llama, dtype="bf16"))
    with pytest.raises(SteelyardError, match="should be a name or come from load_model"):
        model_from(ModelOptions(model=3))


def test_options_make_an_endpoint():
    with serve_chat() as server:
        remote = backend("m", endpoint=server.url, concurrency=2)
        assert (generate([Request("q0")], remote)[0].text, remote.concurrency) == ("q0", 2)
        assert not isinstance(remote, ProbabilityBackend)
        for model, options, message in [
            ("m", {"endpoint": server.url, "dtype": "bfloat16"}, "--dtype is for a local model"),
            ("m", {"endpoint": server.url, "executor": LocalExecutor()}, "--cluster is for a"),
            ("m", {"endpoint": server.url, "timeout": 0}, "timeout must be"),
            ("m", {"requests_per_minute": 5}, "--requests-per-minute needs an --endpoint"),
            (server.url, {}, "as --endpoint"),
            (remote, {"cache_mb": 5}, "only for a model that is given by name"),
        ]:
            with pytest.raises(SteelyardError, match=message):
                backend(model, **options)


def test_options_make_a_local_model(folder):
    local = backend(str(folder), chat_template=False)
    assert (local.describe().dtype, local.describe().chat_template) == ("float32", False)
    assert isinstance(local, ProbabilityBackend)
    assert backend(local) is local


class Backwards(LocalExecutor):
    """Finishes its calls in reverse, as a cluster may."""

    def map(self, calls):
        return reversed([call() for call in calls])


def test_an_executor_gives_the_replies_and_probabilities_of_a_local_model(folder):
    requests = [Request(f"q{i}", max_tokens=3, temperature=1) for i in range(20)]
    queries = [(request, ["a", "no"]) for request in requests]
    local = LocalModel(folder)
    with Backwards() as executor:
        spread = backend(folder, executor)
        assert (spread.identity(), spread.describe()) == (local.identity(), local.describe())
        assert generate(requests, spread) == generate(requests, local)
        both = zip(spread.continuations(queries), local.continuations(queries), strict=True)
        for ours, wanted in both:
            assert ours.log_probability == pytest.approx(wanted.log_probability, abs=1e-4)
        with pytest.raises(SteelyardError, match="hub id or folder, not a loaded model"):
            backend(load_model(folder), executor)
