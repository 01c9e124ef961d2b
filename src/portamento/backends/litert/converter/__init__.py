"""litert-torch, in a process of its own.

Importing it turns JAX to float64 and edits torch's logging, and its native code aborts on some graphs.
"""
