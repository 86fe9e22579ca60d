"""Which quantizers are guilty, and why. `investigation` runs the steps in the other files."""
