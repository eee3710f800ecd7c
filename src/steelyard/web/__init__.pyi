from .application import create_app as create_app
from .application import export_site as export_site
