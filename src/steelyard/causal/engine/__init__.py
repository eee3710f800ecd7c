"""Interchange interventions on the decoder, recomputing only what follows each patch.

1. `traces` runs a batch's bases and sources once and keeps what the patches will read.
2. `branches` restarts the base at each patch: later layers only, from the patched token on. The
   patches of one position run as one batch, which each joins at its own layer.
3. `runner` cuts long work into batches that fit in memory, and makes it resumable.

This is the only part of the track that reads the decoder's blocks.
"""
