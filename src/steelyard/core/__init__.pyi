from .errors import DownloadError as DownloadError
from .errors import SteelyardError as SteelyardError
from .errors import SteelyardWarning as SteelyardWarning
from .page import write_report as write_report
from .result import Provenance as Provenance
from .result import Result as Result
from .result import Score as Score
from .tables import read_table as read_table
