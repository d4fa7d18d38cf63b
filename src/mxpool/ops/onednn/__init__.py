"""The oneDNN backend: the plans that oneDNN computes exactly as mxpool defines them."""
