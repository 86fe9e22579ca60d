"""Judge a quantized file: against limits, and against an earlier file's baseline."""
