"""The catalogue, written with the same arguments that users have."""
