from .draws import Draws as Draws
from .loading import choose_task as choose_task
from .loading import load as load
from .pairs import Pair as Pair
from .pairs import Pairs as Pairs
from .pairs import Task as Task
from .sources import local_files as local_files
