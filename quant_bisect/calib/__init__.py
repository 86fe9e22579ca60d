"""Choose encodings: Max calibration, and ESC with its two stages."""
