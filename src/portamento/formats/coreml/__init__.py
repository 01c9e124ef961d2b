"""Core ML programs: `.mlpackage` and compiled `.mlmodelc` folders."""
