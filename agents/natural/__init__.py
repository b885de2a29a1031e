"""Fisher-vector products and the trust-region step."""
