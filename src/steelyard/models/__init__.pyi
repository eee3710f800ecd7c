from . import admission as admission
from . import generation as generation
from .attention import Packing as Packing
from .decoder import Decoder as Decoder
from .decoder import Model as Model
from .loading import ModelSpec as ModelSpec
from .loading import load_model as load_model
