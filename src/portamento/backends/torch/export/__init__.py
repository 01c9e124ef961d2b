"""Make any torch module ready for an exporter."""
