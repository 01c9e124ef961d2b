"""One Runner a framework. Each module imports its framework, so import it only when needed."""
