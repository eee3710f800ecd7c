"""Expressions that a model wrote: parsed into plain trees and compared by their values.

SymPy's and math-verify's parsers hand text to Python's `eval`, and only killing a process stops
their work on a tower of powers. Here text is never run and every operation has a bounded cost, so
a time limit needs neither a signal nor a second process.
"""
