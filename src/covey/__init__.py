"""Train many model replicas on few devices."""
