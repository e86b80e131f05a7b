"""The global view: tensors that report the global batch's shape, and hold only this rank's rows.

A plain tensor is equal on all ranks, so all ranks take the same branches. An operation with a rule runs on the local
rows. Any other gathers its operands and runs whole: a missing rule costs speed, and never correctness.

A rank's own rows carry their true gradient. That of a plain tensor is the sum of the ranks' gradients, so a backward
starts from 1 on the first rank and from 0 on the others. Unlike 1 / ranks, that adds no rounding.
"""
