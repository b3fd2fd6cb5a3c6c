"""Calibration, weight transforms, rounding and the simulator."""
