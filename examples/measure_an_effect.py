"""Does a verb sway whom GPT-2 talks about next, as it does people?

Nobody has answered the starter stimuli, so this gives the effect alone. With data="open" it also
gives the similarity to the participants of a published study.
"""

from steelyard import humanlike

result = humanlike.run(
    "openai-community/gpt2", data="starter", experiments="E9", measure="exact", limit=12
)

effect = result.scores["E9/effect"]
print(f"implicit causality: {effect.value:.2f} [{effect.low:.2f}, {effect.high:.2f}]")
