"""How ranks talk: one group interface, over processes and over threads."""
