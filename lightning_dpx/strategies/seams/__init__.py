"""The access to Lightning's private loops and connectors. tests/test_seams.py pins what is relied on here.

Methods are replaced on the objects of one Trainer, for the length of one call, and never on a class.
"""
