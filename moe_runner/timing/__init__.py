"""The device time model: time estimates, calibration and accuracy."""
