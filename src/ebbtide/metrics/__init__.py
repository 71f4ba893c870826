"""What is counted and timed, in forms that can cross to another process."""
