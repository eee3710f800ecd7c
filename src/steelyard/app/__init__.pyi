from .data import fetch_data as fetch_data
from .data import list_data as list_data
from .demo import run_demo as run_demo
from .registry import boards as boards
