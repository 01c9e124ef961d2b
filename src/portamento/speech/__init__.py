"""Audio in, features, CTC decoding and alignment, error rates, manifests."""
