"""How many audio architectures each exporter takes when it is used alone, and how many Portamento does."""
