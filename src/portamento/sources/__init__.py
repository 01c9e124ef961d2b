"""From what the user named to artifacts and a probe."""
