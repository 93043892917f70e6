"""Host-side programs built on the library."""
