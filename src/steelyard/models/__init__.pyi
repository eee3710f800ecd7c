from . import generation as generation
from .decoder import Decoder as Decoder
from .loading import ModelSpec as ModelSpec
from .loading import load_model as load_model
from .model import Model as Model
from .packing import Packing as Packing
