"""One folder a framework or runtime: its runner, its artifact, and its graph builder. None knows a family."""
