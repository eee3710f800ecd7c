"""Running a submission's scripts in a child process, which sees activations and prompts only.

`parent` is the side that Steelyard runs, `child` and `stubs` are the sandboxed side, and `wire` is
what passes between them. The parent trusts nothing that comes back.
"""
