"""Tiny random models that take text, and the slow, plain way of getting their replies."""

import tokenizers
import torch
import transformers

from tests.support import families, tiny

BOS, EOS = 1, 2
CONTEXT = 200
HYBRID = "lfm2"
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
_SYMBOLS = ["<unk>", "<s>", "</s>", *"abcdefghijklmnopqrstuvwxyz0123456789 .,:;?!-()="]


def tokenizer(template=TEMPLATE, adds_bos=True):
    """One token for each character."""
    vocabulary = {symbol: index for index, symbol in enumerate(_SYMBOLS)}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<unk>"))
    core.decoder = tokenizers.decoders.Fuse()
    if adds_bos:
        core.post_processor = tokenizers.processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", BOS)]
        )
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=template, **special
    )


def module(family):
    """Of any family. Our decoder cannot follow `HYBRID`."""
    if family in tiny.CONFIGS:
        return tiny.build(family, max_position_embeddings=CONTEXT)
    return families.build(family, max_position_embeddings=CONTEXT)


def save(family, folder, **options):
    module(family).save_pretrained(folder)
    tokenizer(**options).save_pretrained(folder)
    return folder


def reciter(reply, special=(), template_ends_with="", fast=True):
    """A Llama and its tokenizer. It always writes `reply`, whose entries are distinct tokens."""
    symbols = ["<unk>", "<s>", "</s>", *reply]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({s: i for i, s in enumerate(symbols)}, []))
    core.model.unk_token, core.model.fuse_unk = "<unk>", True
    core.decoder = tokenizers.decoders.Fuse()
    core.add_special_tokens(list(special))
    template = "{{ messages[-1].content }}#" + template_ends_with + "{{ '' }}"
    words = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=template, unk_token="<unk>", eos_token="</s>"
    )
    width = len(symbols) + len(symbols) % 2
    config = transformers.LlamaConfig(
        vocab_size=len(symbols),
        hidden_size=width,
        intermediate_size=2,
        num_hidden_layers=1,
        num_attention_heads=1,
    )
    model = transformers.LlamaForCausalLM(config).eval().requires_grad_(False)
    for weight in model.model.layers.parameters():
        weight.zero_()
    model.model.embed_tokens.weight.copy_(torch.eye(len(symbols), width))
    following = [3, 3, 3, *range(4, len(symbols)), EOS]
    model.lm_head.weight.zero_()[following, range(len(symbols))] = 30
    return (model if fast else off_the_fast_path(model)), words


def off_the_fast_path(model):
    """Double its logits with a hook. Our decoder does not, and so fails the check on loading."""
    model.register_forward_hook(lambda _, __, output: setattr(output, "logits", 2 * output.logits))
    return model


@torch.no_grad()
def next_logits(model, tokens):
    return model(torch.tensor([tokens]), use_cache=False).logits[0, -1]


def greedy(model, prompt, n):
    """With no cache and no batch."""
    reply = []
    while len(reply) < n and EOS not in reply:
        reply.append(int(next_logits(model, [*prompt, *reply]).argmax()))
    return reply
