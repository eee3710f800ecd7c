"""Who makes which family of models, so that `owner/` is set aside only where it says nothing."""

import re

_FAMILIES = {
    "meta metallama metaai facebook": "llama codellama opt",
    "huggingfaceh4": "zephyr",
    "openai openaicommunity": "gpt chatgpt o",
    "anthropic": "claude",
    "google googledeepmind deepmind": "gemini gemma palm flan ul codegemma recurrentgemma",
    "mistral mistralai": "mistral mixtral codestral ministral pixtral magistral devstral",
    "qwen alibaba alibabacloud": "qwen qwq codeqwen",
    "deepseek deepseekai": "deepseek",
    "microsoft": "phi orca",
    "cohere cohereforai coherelabs": "command aya",
    "xai": "grok",
    "01ai zerooneai": "yi",
    "tii tiiuae": "falcon",
    "databricks": "dbrx dolly",
    "allenai ai2": "olmo tulu",
    "eleutherai": "pythia",
    "ai21 ai21labs": "jamba jurassic",
    "amazon aws": "nova titan",
    "ibm ibmgranite": "granite",
    "nvidia": "nemotron",
    "mosaicml": "mpt",
    "bigscience": "bloom bloomz",
    "lmsys": "vicuna",
    "thudm zhipu zhipuai zaiorg zai": "glm chatglm",
    "moonshot moonshotai": "kimi",
    "snowflake": "arctic",
}
MAKERS = {
    family: frozenset(makers.split())
    for makers, families in _FAMILIES.items()
    for family in families.split()
}
MAKERS["codellama"] |= {"codellama"}
# EleutherAI's GPT-J and GPT-NeoX begin as OpenAI's models do.
MAKERS["gpt"] |= {"eleutherai"}

HOSTS = frozenset(
    re.findall(
        r"\S+",
        "accounts anyscale azure bedrock chutes deepinfra fireworks fireworksai groq hf "
        "huggingface huggingfaceco models openrouter replicate together togetherai vertex "
        "vertexai vllm",
    )
)
"""They serve other makers' models under the makers' names."""

EDITIONS = frozenset(
    re.findall(
        r"\S+",
        "air base chat code coder distill flash haiku instruct large lite math max medium mini moe "
        "nano nemo next opus plus preview pro small sonnet thinking tiny turbo vision vl a o r",
    )
)
"""Makers' own words. A stranger's model that is named with no others passes for the original."""
