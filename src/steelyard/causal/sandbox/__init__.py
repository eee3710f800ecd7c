"""Running a submission's scripts in a child process, which sees activations and prompts only.

`scripts`, `process` and `bubblewrap` are the parent's side, and `child` and what it imports the
other. The parent trusts nothing that comes back.
"""
