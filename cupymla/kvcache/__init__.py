"""The paged KV cache, and the manager that hands its pages out to sequences."""
