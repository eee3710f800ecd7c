"""Making a Decoder from a model's parts, above all where a short prompt would hide a fault."""

from functools import partial
from types import MethodType

import pytest
import torch
from accelerate.utils import convert_outputs_to_fp32
from torch.nn.utils import prune
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.llama import modeling_llama

from steelyard import SteelyardError, circuits, load_model
from steelyard.models import ModelSpec, Packing
from steelyard.models.layers import MLP, OwnMLP
from tests.support import families, tiny

LONG = [3 + i * 7 % 47 for i in range(60)]


@torch.no_grad()
def assert_same_logits(module, tokens=LONG):
    decoder = load_model(module).decoder
    packing = Packing.of([tokens], decoder.device)
    ours = decoder.logits(decoder.forward(decoder.context(packing)))[packing.grid]
    torch.testing.assert_close(ours, module(torch.tensor([tokens])).logits, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gemma3_text", {"sliding_window": 30}),
        ("phi3", {"sliding_window": 30}),
        ("gpt_neo", {"window_size": 30}),
        ("llama", {"sliding_window": 30, "attn_logit_softcapping": 1.0, "logits_scaling": 3.0}),
        ("bloom", {"n_head": 6, "hidden_size": 24}),
    ],
)
def test_a_window_longer_than_the_check_is_followed_and_a_stray_setting_is_not(family, changes):
    assert_same_logits(families.build(family, **changes))


def test_a_family_with_a_new_name_needs_no_code():
    module = families.build("cohere")
    module.config.model_type = "unheard_of"
    assert_same_logits(module)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_flat_attention_does_not_hide_how_queries_turn(dtype):
    module = families.build("smollm3")
    for layer in module.model.layers:
        layer.self_attn.q_proj.weight.data *= 1e-4
    turns = [b.attention.rotary is not None for b in load_model(module.to(dtype)).decoder.blocks]
    assert turns == [bool(layer.self_attn.use_rope) for layer in module.model.layers]
    assert len(set(turns)) == 2


def test_a_cap_that_the_model_ignores_is_ignored_in_half_precision_too():
    caps = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
    decoder = load_model(families.build("gemma3", text_config=caps).bfloat16()).decoder
    assert {decoder.logit_cap, *(block.attention.cap for block in decoder.blocks)} == {None}


def test_of_two_close_rotary_embeddings_each_layer_gets_its_own():
    assert_same_logits(families.build("granite_swa", layer_rope_theta=[1e6, 1.1e6] * 2))


def clipping(attend):
    return lambda module, q, k, v, *more, **named: attend(
        module, q, k, v.clamp(-25, 25), *more, **named
    )


def scaling_late(attend):
    return lambda module, q, *more, position_ids, **named: attend(
        module, q * (1 + (position_ids[..., None] > 40)), *more, **named
    )


@pytest.mark.parametrize("change", [clipping, scaling_late])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_that_differs_only_far_out_has_no_graph(monkeypatch, change, dtype):
    attend = change(modeling_llama.eager_attention_forward)
    monkeypatch.setattr(modeling_llama, "eager_attention_forward", attend)
    model = load_model(families.build("llama").to(dtype))
    with pytest.raises(SteelyardError, match=r"layers\.0\.self_attn \(LlamaAttention\) does with"):
        circuits.discover(model, tiny.pairs())


def test_an_mlp_that_differs_only_on_huge_activations_is_left_to_the_model(monkeypatch):
    def clipped(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=25)) * self.up_proj(x))

    assert isinstance(load_model(families.build("llama")).decoder.blocks[0].mlp, MLP)
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", clipped)
    assert isinstance(load_model(families.build("llama")).decoder.blocks[0].mlp, OwnMLP)


def test_a_text_may_not_pass_the_chunk_that_attention_is_cut_into():
    module = families.build("llama4_text", attention_chunk_size=20)
    assert load_model(module).decoder.max_length == 20
    assert_same_logits(module, LONG[:20])


@pytest.mark.parametrize(
    ("family", "part"),
    [("mamba", r"layers\.0\.mixer \(MambaMixer\)"), ("bitnet", r"self_attn\.attn_sub_norm")],
)
def test_a_part_that_we_cannot_follow_is_named_from_the_config_alone(tmp_path, family, part):
    families.config_of(family).save_pretrained(tmp_path)
    with pytest.raises(SteelyardError, match=part):
        circuits.Graph.of_spec(ModelSpec(str(tmp_path)))


@pytest.mark.parametrize("family", ["gptj", "phi", "gemma3", "gpt_oss"])
def test_the_graph_of_a_config_is_that_of_its_model(tmp_path, family):
    families.config_of(family).save_pretrained(tmp_path)
    graph = circuits.Graph.of(load_model(families.build(family)))
    assert circuits.Graph.of_spec(ModelSpec(str(tmp_path))) == graph
    assert graph.parallel_attn_mlp == (family in ("gptj", "phi"))


def test_a_probe_that_a_user_has_put_on_a_layer_is_no_part_of_it():
    module = families.build("llama")
    module.model.layers[1].probe = torch.nn.Linear(families.WIDTH, 2)
    assert_same_logits(module)


def test_the_check_names_the_layer_that_differs():
    module = families.build("phi")
    module.model.layers[2].mlp.register_forward_hook(lambda part, inputs, output: output * 2)
    with pytest.raises(SteelyardError, match="first differ in layer 2"):
        load_model(module)


def test_the_check_halves_its_prompt_while_memory_runs_out():
    module, lengths, most = families.build("llama"), [], 6

    def limited(part, inputs):
        lengths.append(inputs[0].shape[1])
        if lengths[-1] > most:
            raise torch.OutOfMemoryError

    module.lm_head.register_forward_pre_hook(limited)
    load_model(module)
    assert lengths == [12, 6]
    most = 0
    with pytest.raises(SteelyardError, match=r"Not even one prompt fits .* --dtype bfloat16"):
        load_model(module)


def test_experts_take_no_gradient_and_no_dropout_from_a_model_in_training():
    module = families.build("mixtral", router_jitter_noise=0.5)
    pairs, options = tiny.pairs(6), {"method": "mask", "steps": 2, "progress": False}
    wanted = circuits.discover(load_model(module), pairs, **options).scores
    found = circuits.discover(load_model(module.train()), pairs, **options).scores
    assert torch.equal(found, wanted)
    assert all(weight.grad is None and weight.requires_grad for weight in module.parameters())


@pytest.mark.parametrize("family", ["codegen", "hyperclovax"])
def test_training_after_loading_reaches_the_parts_that_are_copies(family):
    model, pairs = load_model(families.build(family)), tiny.pairs(6)
    model.module.load_state_dict({name: 0.8 * x for name, x in model.module.state_dict().items()})
    found, wanted = (circuits.discover(m, pairs, "eap") for m in (model, load_model(model.module)))
    assert torch.equal(found.scores, wanted.scores)


def test_backward_rules_are_refused_where_they_cannot_reach():
    model = load_model(families.build("mixtral"))
    with pytest.raises(SteelyardError, match="cannot reach inside this model's MixtralSparseMoe"):
        circuits.discover(model, tiny.pairs(), method="relp", progress=False)


def attribution(module):
    return circuits.discover(load_model(module), tiny.pairs(6), "eap", progress=False).scores


compiled = partial(torch.compile, backend="eager")


def with_compiled_parts(module):
    module.forward = compiled(module.forward)
    module.model.layers[0] = compiled(module.model.layers[0])
    module.model.layers[1].compile(backend="eager")
    return module


def with_wrapped_parts(module):
    for part in (module, module.model.layers[0]):
        part.forward = torch.no_grad()(part.forward)
    return module


def ready_for_pruning(module):
    prune.identity(module.model.layers[0].self_attn.q_proj, "weight")
    return module


def as_a_trainer_leaves_it(module):
    """Do what accelerate does for mixed precision, without its state for the whole process."""
    module._original_forward = module.forward
    forward = convert_outputs_to_fp32(torch.autocast("cpu")(type(module).forward))
    module.forward = MethodType(forward, module)
    return module


def made_in_inference_mode(module):
    with torch.inference_mode():
        return families.build("mixtral")


@pytest.mark.parametrize(
    "change",
    [
        compiled,
        with_compiled_parts,
        with_wrapped_parts,
        ready_for_pruning,
        as_a_trainer_leaves_it,
        made_in_inference_mode,
    ],
)
def test_how_a_model_was_set_up_to_run_changes_no_score(change):
    wanted = attribution(families.build("mixtral"))
    assert torch.equal(attribution(change(families.build("mixtral"))), wanted)


def test_a_wrapper_that_changes_a_layer_is_refused():
    module = families.build("llama")
    layer = module.model.layers[1]
    layer._original_forward = layer.forward
    layer.forward = lambda *given, **named: layer._original_forward(*given, **named) + 1
    with pytest.raises(SteelyardError, match="first differ in layer 1"):
        load_model(module)


def test_a_model_loads_under_another_default_device():
    module = families.build("llama")
    with torch.device("meta"):
        assert load_model(module).decoder.device.type == "cpu"


class CardsProducts(TorchDispatchMode):
    """Rounds the factors of float32 products to ten bits while a card would."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        is_product = operation in (torch.ops.aten.mm.default, torch.ops.aten.bmm.default)
        is_on = torch.backends.cuda.matmul.fp32_precision == "tf32"
        if is_product and is_on and args[0].dtype == torch.float32:
            args = [((x.view(torch.int32) + 2**12) & -(2**13)).view(x.dtype) for x in args]
        return operation(*args, **kwargs or {})


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="needs torch 2.9")
def test_tf32_is_not_taken_for_a_fault_and_stays_as_it_was_set():
    module, matmul = families.build("mistral"), torch.backends.cuda.matmul
    with torch.backends.flags(fp32_precision="tf32"), CardsProducts():
        assert load_model(module).decoder.dtype == torch.float32
        assert matmul.fp32_precision == "tf32"
    assert matmul.fp32_precision != "tf32"


def test_a_matrix_that_is_used_without_its_module_is_named():
    model = load_model(families.build("bloom", pretraining_tp=2, slow_but_exact=True))
    with pytest.raises(SteelyardError, match=r"self_attention\.dense \(Linear\), which its"):
        circuits.Graph.of(model)
