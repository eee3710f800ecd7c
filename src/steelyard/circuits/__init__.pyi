from .circuit import Circuit as Circuit
from .discovery import discover as discover
from .evaluation import evaluate as evaluate
from .files import load_circuit as load_circuit
from .files import save_circuit as save_circuit
from .graph import Graph as Graph
from .views import view as view
