"""The executor for a Dask cluster.

1. `parcels` wraps a call, and names the files that it reads.
2. `client` submits parcels, and sends a worker the files that it turns out to lack.
3. `worker` makes each call in a child process that keeps its model. Unlike a thread of Dask's, it
   can be stopped, and its crash or its memory cannot take the worker down.
"""
