"""What litert-torch lacks or gets wrong, in operators that it gets right. Nothing here imports it.

Each function has its operator's arguments, and returns NotImplemented where the converter needs no help.
"""
