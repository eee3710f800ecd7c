from .loading import load as load
from .pairs import Pair as Pair
from .pairs import Pairs as Pairs
from .pairs import Task as Task
from .sources import Draws as Draws
