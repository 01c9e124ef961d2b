"""A trace holds one side of each branch in a model's code. These find inputs on the other sides, to verify it on."""
