"""Tiny models that can read the starter tasks."""

import tokenizers
import transformers

from steelyard import tasks
from tests.support import tiny


def save_reader(folder, family):
    """A random model whose tokens are the words of the first starter rows of IOI and MCQA."""
    texts = [
        text
        for task in ("ioi", "mcqa")
        for split in ("train", "validation")
        for pair in tasks.load(task, "starter", split=split, limit=20)
        for text in (pair.clean, pair.counterfactual, pair.correct, pair.incorrect)
    ]
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(unk_token="<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    trainer = tokenizers.trainers.WordLevelTrainer(special_tokens=["<unk>", "<s>"])
    words.train_from_iterator(texts, trainer)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, bos_token="<s>")
    tokenizer.save_pretrained(folder)
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 128}
    tiny.build(family, **sizes).save_pretrained(folder)
    return folder
