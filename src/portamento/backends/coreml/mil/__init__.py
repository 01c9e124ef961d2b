"""An interpreter for Core ML programs, in NumPy. Apple's runtime runs only on Apple's systems."""
