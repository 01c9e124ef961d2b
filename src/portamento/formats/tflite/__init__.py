"""LiteRT's `.tflite` files. Field and operator numbers are those of its `schema.fbs`."""
