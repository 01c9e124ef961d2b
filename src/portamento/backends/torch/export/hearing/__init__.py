"""Run a torch model as it is, and hear the path that its code takes."""
