"""``torch.compile`` under the global view.

Dynamo traces the step with the global shapes, and so gives the graph of one device. The view's rules then turn each
segment of that graph into code for a rank's own rows, and that code goes to the user's backend.
"""
