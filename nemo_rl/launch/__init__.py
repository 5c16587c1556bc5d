"""Processes and devices: finding and starting the ranks, signals, and the watchdog."""
