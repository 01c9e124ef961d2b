"""Wrong ports with their faults known, and right ones that look wrong."""
