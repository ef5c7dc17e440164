"""From a kernel, size buckets and device limits to a plan."""
