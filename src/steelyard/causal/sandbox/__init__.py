"""Running a submission's scripts in a child process, which sees activations and prompts only.

`proxy` and `process` are the parent's side, `child` and `stubs` are the child's, and `wire` is what
passes between them. The parent trusts nothing that comes back.
"""
