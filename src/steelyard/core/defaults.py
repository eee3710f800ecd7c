"""Defaults that the command line must know without importing the code that uses them."""

MODEL = "openai-community/gpt2"
BUILT_IN_DATA = ("official", "starter")
DEMO_PAIRS = 32
DEMO_HOME = "steelyard-demo"
DEMO_REPORT = "steelyard-demo.html"
MODEL_REPORT = "steelyard-report.html"
DISCOVERY_PAIRS = 100
"""How many pairs of the official or the starter data MIB finds a circuit on."""
DRAWN_EDGES = 40
DRAWING = "steelyard-circuit.html"
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CPU_PARAMETERS = 600_000_000
"""The largest model that a server takes unless its operator says otherwise."""
