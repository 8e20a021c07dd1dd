"""Where and how work runs: devices, compiled programs, threads, clocks, and the thresholds for speed."""
