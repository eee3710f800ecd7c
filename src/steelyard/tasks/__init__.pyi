from .loading import load as load
from .loading import local_files as local_files
from .pairs import Pair as Pair
from .pairs import Pairs as Pairs
