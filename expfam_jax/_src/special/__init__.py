"""Functions that keep their digits through the third derivative."""
