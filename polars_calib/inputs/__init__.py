"""What valid input is, and how it is checked."""
