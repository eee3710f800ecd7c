import csv
import re
from collections import defaultdict

import pytest

from steelyard.agreement.catalogs import CATALOGS, load_catalog
from steelyard.agreement.names import match_names
from steelyard.agreement.short_names import (
    chat_twins,
    full_names,
    near_misses,
    same_runs,
    spelling_hint,
)

# A model-written catalog.
OPUS = ["claude-opus-4-5-20251101-high-effort", "claude-opus-4-5-20251101-thinking-16k-low-effort"]
SONNET = ["claude-sonnet-4-5-20250929", "claude-sonnet-4-5-20250929_32K"]
GPT_4O = ["gpt-4o", "gpt-4o-2024-05-13", "gpt-4o-2024-11-20"]
GEMINI = ["gemini-1.5-pro-001", "gemini-1.5-pro-api-0514"]
MAVERICK = "Llama-4-Maverick-17B-128E-Instruct"
OTHERS = """
    claude-3-opus-20240229 claude-opus-4-1-20250805-base gemini-3-pro-preview-11-2025
    gemini-1.5-pro-exp-0827 gemini-2.0-flash-thinking-exp-1219 gemini-exp-1206 gpt-4-0613
    gpt-4-32k-0613 gpt-4-base gpt4-1106 gpt-5-mini gpt-5-mini-high gpt-5-chat o1-preview-2024-09-12
    Qwen2-72B-Instruct Qwen3-235B-A22B qwen3-235b-a22b-thinking qwen3-30b-a3b-thinking-2507
    qwen3-max-2025-09-23 QwQ-32B-Preview Llama-3-8B Llama-3-8B-Instruct Llama-3.1-70B-Instruct
    Falcon-180B-Chat DeepSeek-V3-0324 DeepSeek-V3.2-Exp Yi-9B-Base Yi-9B-Instruct Phi-4-reasoning
    Phi-3-medium-4k-instruct kimi-k2-instruct kimi-k2-thinking kimi-k2.5-thinking mistral-large-2407
    Mistral-7B-v0.1 mistral-7b-instruct Mixtral-8x7B-v0.1 Mixtral-8x7B-Instruct-v0.1
"""
KNOWN = [*OPUS, *SONNET, *GPT_4O, *GEMINI, MAVERICK, *OTHERS.split()]


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("Claude Opus 4.5", OPUS),
        ("Opus 4.5 (low)", OPUS[1:]),
        ("Claude Sonnet 4.5", SONNET),
        ("Claude 4.5 Sonnet (Thinking)", SONNET[1:]),
        ("Claude 4.5 Sonnet (Non-reasoning)", SONNET[:1]),
        ("claude-opus-4-1@20250805", ["claude-opus-4-1-20250805-base"]),
        ("us.anthropic.claude-3-opus-20240229-v1:0", ["claude-3-opus-20240229"]),
        ("GPT-4o", GPT_4O),
        ("GPT-4o (Nov '24)", GPT_4O[2:]),
        ("GPT-4", ["gpt-4-0613"]),
        ("GPT-4 Turbo", ["gpt4-1106"]),
        ("Gemini 1.5 Pro", GEMINI),
        ("Gemini 3 Pro", ["gemini-3-pro-preview-11-2025"]),
        ("Gemini 2.0 Flash Thinking", ["gemini-2.0-flash-thinking-exp-1219"]),
        ("Qwen3 Max", ["qwen3-max-2025-09-23"]),
        ("Qwen3 235B", ["Qwen3-235B-A22B"]),
        ("Qwen2 72B", ["Qwen2-72B-Instruct"]),
        ("Kimi K2.5", ["kimi-k2.5-thinking"]),
        ("Llama 4 Maverick", [MAVERICK]),
        ("mixtral:8x7b", ["Mixtral-8x7B-Instruct-v0.1"]),
    ],
)
def test_a_short_name_stands_for_the_snapshots_and_efforts_of_one_model(name, meant):
    assert full_names([name], [KNOWN]) == full_names([name], [KNOWN[::-1]]) == {name: meant}


def test_a_name_that_leaves_doubt_or_is_an_entry_takes_nothing():
    names = """Claude Opus 4, Claude Haiku 4.5, Gemini, Gemini 2.0 Flash, gemini-1.5-pro-002, GPT-5,
        gpt-5-mini, GPT-5 mini (low), GPT-4o mini, gpt-4o-2024-08-06, o1, Qwen2 7B, Qwen2.5 72B,
        Qwen3, Qwen3 30B, Qwen3 30B 2507, QwQ 32B, Llama 3 8B, Llama 3.1, Llama 4, DeepSeek V3,
        DeepSeek V3.2, Yi 9B, Phi-4, Phi-3 medium, Kimi K2, Mistral Large, Mistral 7B, Mixtral 8x7B,
        Qwen/Qwen2-72B, meta-llama/Llama-4-Maverick-17B-128E, ann/Claude-3-Opus,
        claude-sonnet-4-5-20250929"""
    for name in re.split(r",\s+", names):
        assert name not in full_names([name, "Grok 4"], [KNOWN])


@pytest.mark.parametrize(
    ("name", "others", "meant"),
    [
        ("Claude Sonnet 4.5", ["Claude Sonnet 4.5 (thinking)"], SONNET[:1]),
        ("Claude Sonnet 4.5", ["Claude Sonnet 4.5 (no thinking)"], SONNET[1:]),
        ("Claude Sonnet 4.5", ["claude-sonnet-4.5"], SONNET),
        ("Claude Opus 4.5", ["Claude Opus 4.5 Thinking"], OPUS[:1]),
        ("Claude Opus 4.5 (high)", ["claude-opus-4.5-high-effort"], None),
        ("GPT-4o", ["gpt-4o-2024-05-13", "Grok 4", "o3"], None),
        ("GPT-4o", ["gpt-4-0613", "claude-3-opus-20240229"], None),
        ("Llama-3.1-70B", ["GPT-4o"], ["Llama-3.1-70B-Instruct"]),
        ("Llama-3.1-70B", ["GPT-4o", "Kimi-K2-Instruct"], ["Llama-3.1-70B-Instruct"]),
        ("Llama-3.1-70B", ["Qwen2-72B"], None),
        ("Llama 3.1 70B", ["Qwen2 72B", "Gemma 2 9B", "Llama 3 8B Instruct"], None),
        ("Llama 3.1 70B", ["Qwen2 72B Instruct", "gemma-2-9b-it"], None),
        ("Llama 3.1 70B", ["Qwen2 72B", "Gemma 2 9B", "DeepSeek-V3 Base"], None),
        ("Falcon 180B", ["GPT-4"], ["Falcon-180B-Chat"]),
        ("Falcon 180B", [], None),
        ("meta-llama/llama-4-maverick", ["openai/o3", "llama-3.3-70b-instruct"], [MAVERICK]),
    ],
)
def test_the_rest_of_the_table_tells_what_a_name_means(name, others, meant):
    assert full_names([name, *others], [KNOWN]).get(name) == meant
    assert full_names([*others[::-1], name], [KNOWN]).get(name) == meant


def test_a_base_model_has_a_chat_twin_unless_the_table_means_base_models():
    assert chat_twins(["Llama 3 8B", "Qwen2 72B"], KNOWN) == {"Llama 3 8B": "Llama-3-8B-Instruct"}
    assert chat_twins(["meta-llama/Meta-Llama-3-8B"], KNOWN) == {}
    assert chat_twins(["Llama 3 8B", "Llama 3 8B Instruct"], KNOWN) == {}


@pytest.mark.parametrize(
    ("first", "second", "linked"),
    [
        ("gpt-5.1_high gpt-5.1_low", "gpt-5.1-2025-11-13-high", True),
        ("claude-4-1-opus-20250805-base", "claude-opus-4-1-20250805", True),
        ("claude-opus-4-20250514-thinking-32k", "claude-opus-4-20250514_32K", True),
        ("gemini-3-pro", "gemini-3-pro-preview", True),
        ("claude-opus-4-20250514-thinking-16k", "claude-opus-4-20250514_32K", False),
        ("o3", "o3-2025-04-16_medium", False),
        ("gpt-4o", "gpt-4o-2024-05-13 gpt-4o-2024-08-06", False),
        ("gpt-4o-2024-03-27", "gpt-4o-2025-03-27", False),
        ("grok-3-mini_high grok-3-mini-beta_low", "grok-3-mini-beta_high", False),
        ("qwen3-max-preview", "qwen3-max-2025-09-23", False),
        ("o1", "o1-preview", False),
        ("DeepSeek-V3", "DeepSeek-V3-0324", False),
    ],
)
def test_only_the_very_same_run_is_linked_across_sources(first, second, linked):
    sources = [first.split(), second.split()]
    links = {sources[0][0]: second} if linked else {}
    assert same_runs(sources) == same_runs(sources[::-1]) == links


@pytest.mark.parametrize(
    ("name", "near"),
    [
        ("Kimi K2", ["kimi-k2-instruct", "kimi-k2-thinking"]),
        ("Mistral Large", ["mistral-large-2407"]),
        ("Mixtral 8x7B", ["Mixtral-8x7B-v0.1"]),
        ("Claud 3 Opus", ["claude-3-opus-20240229"]),
        ("llama3:8b-instruct-q4_K_M", ["Llama-3-8B-Instruct"]),
        ("Phi-3 medium", ["Phi-3-medium-4k-instruct"]),
    ],
)
def test_near_misses(name, near):
    assert near_misses([name], KNOWN) == near_misses([name], KNOWN[::-1]) == {name: near}


def test_other_models_are_never_suggested():
    names = """Claude-Opus-4 Claude-Haiku-4.5 gemini-1.5-pro-002 gemini-1.5-flash gpt-4o-2024-08-06
        gpt-4o-mini Qwen2.5-72B-Instruct Qwen2-7B-Instruct Qwen/Qwen2-72B Qwen3-235B-A22B-Base
        Llama-3-8B-Instruct-SimPO DeepSeek-V3 mistral-large-2411 Mistral-7B-v0.3 Magistral-Large
        Phi-3-medium-128k-instruct mine"""
    assert not any(near_misses(names.split(), KNOWN).values())


def test_the_hint_names_its_flag_in_a_sentence_of_its_own():
    hint = spelling_hint({"Kimi K2": ["kimi-k2-instruct"], "mine": []})
    suggestion, advice = hint.split(". ")
    assert "kimi-k2-instruct" in suggestion
    assert "--" not in suggestion
    assert "--aliases" in advice


# What follows judges matches by the letters and figures of two names, without the matcher's parser.
DATES = re.compile(
    r"(?<![\d.])(20\d\d.?\d\d.?\d\d|(\d\d\D){1,2}20\d\d|\d{4}|[01]\d[-/]\d\d|00\d)(?![\db])"
)
SIZES = re.compile(r"[\dx.]+b")
EFFORTS = re.compile(r"[-_](x?high|medium|low|minimal|(no)?thinking|effort|auto|\d\d?k)\b", re.I)
TIERS = re.compile(
    r"opus|sonnet|haiku|pro|flash|lite|(?<!ge)mini(?!m)|nano|large|small|code|vl|max"
)


def traits(name):
    """Give a name's size, the figures of its version, and its tier."""
    text = re.sub(r"^[^(]*/|c4ai|v0[._]?\d|v1[:.]0|(?<=b.)a\d+b|17b.\d+e", "", name.lower())
    text = re.sub(r"\(\d\d/\d\d\)|\d+k|\dbit|bf16|fp8", "", DATES.sub("", text))
    text = re.sub(r"-1_(?=\db)", "-1.", text)
    return SIZES.findall(text), re.findall(r"[1-9]", SIZES.sub("", text)), {*TIERS.findall(text)}


def is_tuned(name):
    return bool(re.search(r"(?<![a-z])(instruct|inst?|it|chat)(?![a-z])", name.lower()))


@pytest.fixture(scope="module")
def catalogs(shared):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STEELYARD_DATA", str(shared / "data"))
        tables = [load_catalog(name).tables for name in CATALOGS if name != "none"]
    return [sorted({name for table in some for name in table.models}) for some in tables]


@pytest.fixture(scope="module")
def matches(catalogs):
    """Every match of every catalog's names, as written and shortened, whole and one by one."""

    def family(name):
        return re.sub(r"^.*/|meta.|google.|[^a-z]", "", name.lower())[:2]

    def shortened(name):
        return re.sub(r"-(instruct|it)$", "", EFFORTS.sub("", DATES.sub("", name)), flags=re.I)

    tables = [*catalogs, *([shortened(name) for name in names] for names in catalogs)]
    singles = {name.lower() for names in tables for name in names if "/" not in name}
    found = []
    for known in catalogs:
        families = defaultdict(list)
        for name in known:
            families[family(name)].append(name)
        results = [full_names(names, [known]) for names in tables]
        results += [
            full_names([name, "Grok 9"], [families[family(name)]])
            for name in singles
            if family(name) in families
        ]
        pairs = {(name, *entries) for result in results for name, entries in result.items()}
        untuned = {key for name, key in match_names(known).items() if not is_tuned(name)}
        found += [(name, entries, untuned) for name, *entries in pairs]
    assert len(found) > 300
    return found


def test_no_match_has_another_size_version_or_tier(matches):
    pairs = {(name, entry) for name, entries, _ in matches for entry in entries}
    assert [pair for pair in pairs if traits(pair[0]) != traits(pair[1])] == []


def test_no_match_takes_a_chat_model_for_a_base_model_of_the_catalog(matches):
    for name, entries, untuned in matches:
        assert len(set(map(is_tuned, entries))) == 1, name
        if is_tuned(name) != is_tuned(entries[0]):
            assert not is_tuned(name)
            assert match_names([name])[name] not in untuned


def test_no_match_joins_what_epoch_calls_two_models(matches, shared):
    path = shared / "data" / "agreement" / "epoch-2025-12" / "model_versions.csv"
    with path.open(encoding="utf-8-sig", newline="") as file:
        model = {row["id"].lower(): row["Model"] for row in csv.DictReader(file) if row["Model"]}
    for name, entries, _ in matches:
        assert len({model.get(other.lower()) for other in (name, *entries)} - {None}) < 2, name


def test_no_suggestion_has_another_size_version_or_tier(catalogs):
    names = sorted({name for known in catalogs for name in known})
    pairs = {
        (name, entry)
        for known in catalogs
        for name, entries in near_misses(sorted({*names} - {*known}), known).items()
        for entry in entries
    }
    assert len(pairs) > 300
    assert [pair for pair in pairs if traits(pair[0]) != traits(pair[1])] == []
