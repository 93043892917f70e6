"""GLMs on data that is read in batches, a pass at a time."""
