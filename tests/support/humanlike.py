"""Synthetic tables, a tiny talker and a stand-in for the official files. None is human data."""

import csv
import json

import openpyxl
import tokenizers
import transformers

from tests.support import tiny

WORDS = "Round Spiky round she he her his Yes No agree strongly disagree . , because"


def table(path, header, *rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header.split(","), *rows])
    return path


def read_csv(path):
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def counts(path, cells, codes=("Round", "Spiky", "Other")):
    """`cells` maps a Question_ID to its counts of `codes`."""
    rows = [(id_, *one) for id_, ns in cells.items() for one in zip(codes, ns, strict=False)]
    return table(path, "Question_ID,Coding,count", *rows)


def result_of(outcome):
    code, out, err = outcome
    assert code == 0, err
    return json.loads(out)


def error_of(outcome):
    code, out, err = outcome
    assert (code, out) == (2, ""), err
    return err.splitlines()[-1]


def save_talker(folder):
    """A random chat model that knows so few words that every answer has some probability."""
    names = ["<unk>", "<s>", "</s>", *WORDS.split()]
    model = tokenizers.models.WordLevel({name: i for i, name in enumerate(names)}, "<unk>")
    words = tokenizers.Tokenizer(model)
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, bos_token="<s>", eos_token="</s>", unk_token="<unk>"
    )
    tokenizer.chat_template = "{% for m in messages %}<s> {{ m.content }} </s> {% endfor %}<s> "
    tokenizer.save_pretrained(folder)
    sizes = {"vocab_size": len(names), "max_position_embeddings": 512}
    tiny.build("llama", **sizes).save_pretrained(folder)
    return folder


# Experiment: its conditions, Factor 2, Stimuli 1, and the codes of its people.
OFFICIAL = {
    "E1": (("Round", "Sharp"), "0", "zuvo", ("Round", "Spiky")),
    "E2": (("Open syllable", "Closed syllable"), "0", "When Zuvo left", ("Female", "Male")),
    "E3": (("Predictive", "Neutral"), "LS", "He went to the", ("Short", "Long")),
    "E4": (("word meaning", "semantic"), "bark", "The bark was rough.", ("1", "0")),
    "E5": (("PO_Inducing", "DO_Inducing"), "0", "The cook gave the pie", ("PO", "DO")),
    "E6": (("plural", "one"), "N1N2", "The cook hit the thief with a pan.", ("NP", "VP")),
    "E7": (("DO", "PO"), "0", "The cook gave the pie the boy.", ("1", "0")),
    "E8": (("Weak", "Strong"), "0", "Who painted the Odyssey?", ("1", "0")),
    "E9": (("SE", "ES"), "FM", "Ann bored Tom because", ("Subject", "Object")),
    "E10": (("Bridging", "Elaborative"), "0", "The egg fell.", ("1", "0")),
}


def official_files(folder):
    """Four cells an experiment. Three of four people give the first code in the first condition."""
    folder.mkdir(parents=True)
    book, people = openpyxl.Workbook(), []
    book.remove(book.active)
    for key, (conditions, factor, text, codes) in OFFICIAL.items():
        sheet = book.create_sheet(key)
        sheet.append(["ID", "Item", "Condition", "Prompt0", "Factor-2", "Stimuli-1"])
        for cell in range(4):
            number, item, condition = cell + 1, cell // 2 + 1, conditions[cell % 2]
            sheet.append([number, item, condition, f"{key}\\ncell {number}", factor, text])
            for person in range(4):
                who, code = f"secret{cell}{person}", codes[(person == 0) != (cell % 2)]
                rows = {key: code} if key != "E5" else {"E5": codes[cell % 2], "E51": code}
                people += [
                    (
                        who,
                        f"{number}_{name}",
                        item,
                        condition,
                        factor,
                        "caf\xe9",
                        name,
                        one,
                        text,
                        0,
                    )
                    for name, one in rows.items()
                ]
    book.save(folder / "Material_Llama2_0603.xlsx")
    header = "Subject ID,Question_ID,Item,Factor 1,Factor 2,Response,Experiment,Coding,Stimuli 1"
    table(folder / "human_data.csv", f"{header},Stimuli 2", *people)
    table(
        folder / "prompt.csv",
        "Item,Condition,Stimuli,V1,,Prompt,SystemPrompt",
        (1, "Round", "zuvo", 0, "", "", "Take part.\\nBe brief."),
    )
    table(
        folder / "Experiment_3_Items.csv",
        "ID,Item,Condition,Field 1,Field 2,Field 3,Factor 1,Factor 2",
        *((n, 1, 1, "He went to the", "gymnasium", "gymgym", "Neutral", "LS") for n in range(1, 5)),
    )
    table(
        folder / "Items_5.csv",
        "ID,Item,Condition,Stimuli-1,Stimuli-2,V1,Verb1,Verb2",
        *(
            (n, 1, 1, "The cook gave the pie", "The nun sent", 0, "gave", "sent")
            for n in range(1, 5)
        ),
    )
    table(folder / "associataion_dataset.csv", "Pair,Coding", ("bark_tree", 1), ("bark_dog", 0))
    return folder
