"""The steps of `convert`: gather the sources, plan, write, and check what was written."""
