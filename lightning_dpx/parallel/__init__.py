"""How a model lives on devices: processes with gradient buckets, or threads with replicas."""
