"""The Lightning strategies. Each is a short list of delegations to a `Run`."""
