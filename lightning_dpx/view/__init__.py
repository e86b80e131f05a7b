"""The global view: tensors that report the global batch's shape, and hold only this process's rows.

A plain tensor is replicated: it is equal on all ranks, so all ranks take the same branches. An operation with a rule
runs on the local rows. Any other gathers its operands and runs replicated: a missing rule costs speed, and never
correctness.

There are three kinds of tensor, and their gradients differ:

    sliced    a rank's own rows carry their true gradient
    plain     a rank's gradient is partial: the true one is the sum over the ranks
    pending   a sum over the batch, or a value made from such sums; every rank has its complete gradient

A process that drives several devices is one rank. Its local rows are `Parts`, one on each device.
"""
