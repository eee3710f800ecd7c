from . import utils as utils
from .benchmark import Benchmark as Benchmark
from .reporter import Reporter as Reporter
from .tester import Config as Config
from .tester import Tester as Tester
from .utils import get_holistic_benchmark as get_holistic_benchmark
