from .data import fetch_data as fetch_data
from .data import list_data as list_data
from .demo import run_demo as run_demo
from .doctor import examine as examine
from .registry import boards as boards
from .report import report_model as report_model
from .survey import check_finished as check_finished
from .views import view as view
