"""Operating-system threads, timers and interrupts. Nothing here knows about runs."""
