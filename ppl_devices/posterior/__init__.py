"""One reader for each source of draws. Internal."""
