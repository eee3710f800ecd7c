"""The official and the open files that Humanlikeness downloads, each at a pinned version."""

from steelyard.core.downloads import Dataset, HubFile, WebFile


def _official(name: str) -> HubFile:
    commit = "d0d56603ef6d4add3c0a6adb6c80eff88afe8a95"
    return HubFile("XufengDuan/HumanLikeness", commit, f"src/datasets/{name}", "space")


def _github(study: str, repository: str, path: str, sha256: str) -> WebFile:
    name = f"humanlike/{study}/{path.rpartition('/')[2]}"
    return WebFile(name, f"https://raw.githubusercontent.com/{repository}/{path}", sha256)


HUMAN_DATA = _official("human_data.csv")
MATERIALS = _official("Material_Llama2_0603.xlsx")
SYSTEM_PROMPT = _official("prompt.csv")
WORD_FORMS = _official("Experiment_3_Items.csv")
ASSOCIATES = _official("associataion_dataset.csv")  # upstream's spelling
PRIMES = _official("Items_5.csv")

_NAMES = "name_gender", "bethanyhgardner/gender-bias-names/27800502289faa51d2dfd91f72b61ef5086739f6"
NAME_TRIALS = _github(
    *_NAMES,
    "data/exp1_data.csv",
    "4d9145909b8464a7192b5952b831ab9811f56baa042682cdf8617cf3dedc88ec",
)
NAME_FRAMES = _github(
    *_NAMES,
    "materials/exp1_stimuli.xlsx",
    "fb019899efb9382b6cf2c7eb3b138d7b8ecd141d9c293c3d8dc3676af0dac6b6",
)

_WORDS = "short_long_words", "lucy3/experiment_template/ee5463f26860854432a2d9f4eaae71759f27b71b"
WORD_TRIALS = _github(
    *_WORDS,
    "data/reformat.csv",
    "797830688b397784346a9b36b721f7f6fdf42d7a7f6b225e745fa77a5abd76f5",
)
WORD_ITEMS = _github(
    *_WORDS,
    "data/stimuli/long_short_words-materials.txt",
    "362fa242c8c5f6735907157ec815feb22bf1236e156018b0bf8d7aa6deeae099",
)

_VERBS = (
    "implicit_causality",
    "forrestdavis/ImplicitCausality/bb85268f9f724e5bd4f38eaf32d6d137e4819dc8",
)
VERBS = _github(
    *_VERBS, "tools/IC_verbs", "c53c1e88b14a2a2355840ba5929916ea94e195eaa1416a7af07e6a4e605dfa19"
)
VERB_BIASES = _github(
    *_VERBS, "tools/IC_bias", "bef8ac137176ec24ab2dfb29fdd8676266802c5029dc71aa2bbda87502a2e141"
)

_STORIES = "coherence", "jennhu/lm-pragmatics/9fd4be5c0e43162c9d6e09b6024cc000e40b3398"
STORY_TRIALS = _github(
    *_STORIES,
    "human_data/fj/Human_CoherenceInference.csv",
    "ca7615cc780c5779aa3b3d39119f2e570e89f8f878b6950d2fc1325384ba14dc",
)
STORIES = _github(
    *_STORIES,
    "fj_raw_data/CoherenceInferenceScenarios.txt",
    "73a3f72927128f35c23bd891514e5a9a33c4e2d1b391bf8c64d936c25e4b14dc",
)
STORY_KEY = _github(
    *_STORIES,
    "fj_raw_data/CoherenceInferenceKeySimple.txt",
    "760f1c5d7155b34bbced1597fcdb636b225e96d27b9a23587a926676594b1786",
)

OFFICIAL_CREDIT = "Duan, Xiao, Tang and Cai (2024), arXiv 2409.15890, Apache-2.0 licence"
OPEN_CREDITS = {
    "E2": "Gardner and Brown-Schmidt, doi 10.5281/zenodo.10293754",
    "E3": "lucy3's 2018 replication of Mahowald, Fedorenko, Piantadosi and Gibson (2013)",
    "E9": "Ferstl, Garnham and Manouilidou (2011), doi 10.3758/s13428-010-0023-2, as copied by "
    "Forrest Davis",
    "coherence": "Floyd, Jouravlev and colleagues, in Hu et al., arXiv 2212.06801",
}

DATASETS: dict[str, Dataset] = {
    "humanlike": Dataset(
        [HUMAN_DATA, MATERIALS, SYSTEM_PROMPT, WORD_FORMS, ASSOCIATES, PRIMES], OFFICIAL_CREDIT
    ),
    "humanlike-open": Dataset(
        [
            *(NAME_TRIALS, NAME_FRAMES, WORD_TRIALS, WORD_ITEMS),
            *(VERBS, VERB_BIASES, STORY_TRIALS, STORIES, STORY_KEY),
        ],
        "; ".join(OPEN_CREDITS.values()) + "; no licence is stated for any",
    ),
}
