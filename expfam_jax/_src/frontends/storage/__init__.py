"""`save` and `load`. docs/storage.md describes the format."""
