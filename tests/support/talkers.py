"""Tiny random models that take text, and the slow, plain way of getting their replies."""

import tokenizers
import torch
import transformers

from tests.support import tiny

BOS, EOS = 1, 2
CONTEXT = 200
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
    """Of one of our decoder's families, or `opt`, which is none of them."""
    if family in tiny.CONFIGS:
        return tiny.build(family, max_position_embeddings=CONTEXT)
    sizes = {"hidden_size": 24, "ffn_dim": 40, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.AutoConfig.for_model(
        family, vocab_size=tiny.VOCABULARY, max_position_embeddings=CONTEXT, init_std=0.4, **sizes
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return transformers.AutoModelForCausalLM.from_config(config).eval()


def save(family, folder, **options):
    module(family).save_pretrained(folder)
    tokenizer(**options).save_pretrained(folder)
    return folder


@torch.no_grad()
def next_logits(model, tokens):
    return model(torch.tensor([tokens]), use_cache=False).logits[0, -1]


def greedy(model, prompt, n):
    """With no cache and no batch."""
    reply = []
    while len(reply) < n and EOS not in reply:
        reply.append(int(next_logits(model, [*prompt, *reply]).argmax()))
    return reply
