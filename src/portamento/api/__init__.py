"""The public functions: they put the layers below together."""
