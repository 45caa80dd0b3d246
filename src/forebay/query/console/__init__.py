"""What the console reads from the lake, in a process of its own."""
