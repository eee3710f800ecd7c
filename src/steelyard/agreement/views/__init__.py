"""An agreement Result as tables and charts."""

from steelyard.agreement.views.pages import remarks, view

__all__ = ["remarks", "view"]
