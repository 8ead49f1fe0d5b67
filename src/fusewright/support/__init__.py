"""General tools that know nothing of tensors."""
