"""Merge a PEFT adapter into its base's tensors, so that they compute what the unmerged model does."""
