"""One global batch in, one result out. Nothing here sees a Trainer."""
