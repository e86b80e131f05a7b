"""Tools that look at a job without training it: verify, the dry run and the search for workers."""
