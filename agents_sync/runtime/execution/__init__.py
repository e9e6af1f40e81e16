"""Running a turn: its lifecycle, its tasks and its workers."""
