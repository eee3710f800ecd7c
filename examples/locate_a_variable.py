"""Where does GPT-2 hold a city's country? Swaps the city's vector at a few layers."""

import steelyard
from steelyard import causal

ROWS = 16  # a few hundred for narrow intervals

model = steelyard.load_model("openai-community/gpt2")
experiment = causal.Experiment("ravel", "Country", data="starter", limit=ROWS)
result = causal.sweep(model, experiment, layers=[2, 6, 11], positions=["entity_last_token"])

for site in result.details["sites"]:
    print(f"layer {site['layer']}: IIA {site['value']:.2f}")
